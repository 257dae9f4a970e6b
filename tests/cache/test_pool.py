import pytest

from samesay.cache.pool import PagePool, page_name


def published(pool, *names):
    pages = [pool.take() for _ in names]
    for page, name in zip(pages, names, strict=True):
        pool.publish(page, name)
    return pages


def test_a_name_depends_on_every_earlier_token():
    assert page_name(page_name(b"", [1, 2]), [3, 4]) != page_name(page_name(b"", [2, 1]), [3, 4])


def test_a_shared_page_stays_in_use_until_its_last_holder_lets_go():
    pool = PagePool(3)
    [page] = published(pool, b"a")
    pool.share(pool.named[b"a"])
    pool.release([page], keep=False)
    pool.verify([page])
    assert (pool.free, pool.named) == (2, {b"a": page})
    pool.release([page], keep=False)
    assert (pool.free, pool.named) == (3, {})


def test_free_pages_go_first_then_the_one_that_has_lain_longest():
    pool = PagePool(4)
    pool.release(published(pool, b"a", b"b", b"c"), keep=True)
    pool.release([pool.share(pool.named[b"a"])], keep=True)
    pool.verify([pool.take(), pool.take()])
    assert (set(pool.named), pool.available) == ({b"a", b"c"}, 2)


def test_verify_sees_a_leak():
    pool = PagePool(2)
    pool.take()
    with pytest.raises(AssertionError, match="reference count"):
        pool.verify([])


def test_only_the_latest_favoured_pages_are_taken_last():
    pool = PagePool(3)
    pages = [pool.take() for _ in range(3)]
    for page, name in zip(pages, "abc", strict=True):
        pool.publish(page, name)
    pool.release(pages, keep=True)
    for name in "cab":
        pool.favour(name)
    assert [pool.take() for _ in range(3)] == [pages[2], *pages[:2]]
