"""Weights that were kept in the cache folder are the ones that loading would give, or are not used."""

import gc
import os
import shutil
import types

import jax
import numpy as np
import pytest

import samesay
from samesay.model.checkpoints import loading, mapped
from tests import families, tiny


@pytest.fixture
def kept(tmp_path, monkeypatch, pretrained):
    """Lists the kept files."""
    pretrained()  # the kernels come from the usual cache
    monkeypatch.setenv("SAMESAY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(mapped, "_LEAST_BYTES", 0)
    return lambda: sorted((tmp_path / "cache" / "weights").glob("*"))


def assert_same(a, b):
    assert (jax.tree.structure(a.model), a.provenance) == (jax.tree.structure(b.model), b.provenance)
    for own, other in zip(jax.tree.leaves(a.model), jax.tree.leaves(b.model), strict=True):
        assert (own.dtype, np.asarray(own).tobytes()) == (other.dtype, np.asarray(other).tobytes())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"quant": "int4"}),
        pytest.param("deepseek_v3", {"dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param("gemma4_text", {"quant": "int8"}, marks=pytest.mark.long),
    ],
)
def test_a_second_load_maps_the_same_weights_and_reads_no_tensor(tmp_path, kept, monkeypatch, family, options):
    with monkeypatch.context() as uncached:
        uncached.setattr(mapped, "_LEAST_BYTES", 1 << 40)
        expected = samesay.model.load(folder := families.write(tmp_path / "model", family), **options)
    first, [path] = samesay.model.load(folder, **options), kept()
    monkeypatch.setattr(loading, "fill", None)
    for loaded in (first, samesay.model.load(folder, **options)):
        assert_same(loaded, expected)
        address = jax.tree.leaves(loaded.model)[0].unsafe_buffer_pointer()
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if str(path) in line]
        assert any(int(start, 16) < address < int(end, 16) for start, end in spans)
    assert path.stat().st_mode & 0o077 == 0


def test_other_weights_or_settings_in_the_same_place_are_not_taken_for_them(tmp_path, kept):
    names = {samesay.model.load(folder := tiny.write(tmp_path / "model")).fingerprint}
    before = (weights := folder / "model.safetensors").stat()
    shutil.copyfile(tiny.write(tmp_path / "other", tiny.weights(seed=1)) / weights.name, weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` leaves it
    for options in ({}, {"quant": "int4"}, {"dtype": "bfloat16"}):
        names.add(samesay.model.load(folder, **options).fingerprint)
    tiny.write_json(folder / "config.json", tiny.CONFIG | {"rope_theta": 500.0})
    assert len(names | {samesay.model.load(folder).fingerprint}) == len(kept()) == 5


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-1], lambda x: b"", lambda x: x[:-1] + bytes([x[-1] ^ 1])], ids=["short", "empty", "a bit"]
)
def test_a_damaged_file_is_replaced(folder, kept, damage):
    first, [path] = samesay.model.load(folder), kept()
    whole = path.read_bytes()
    path.unlink()  # since the first has it mapped
    path.write_bytes(damage(whole))
    assert_same(samesay.model.load(folder), first)
    assert (kept(), path.read_bytes()) == ([path], whole)


def let_go():
    gc.collect()
    jax.device_put(0)  # JAX lets go of borrowed memory at its next call


def test_the_limit_removes_the_oldest_but_none_in_use(tmp_path, kept, monkeypatch):
    a, b, c = (tiny.write(tmp_path / name) for name in "abc")
    samesay.model.load(a)
    [first], in_use = kept(), samesay.model.load(a)
    monkeypatch.setenv("SAMESAY_CACHE_MB", str(2.5 * first.stat().st_size / 0.75e6))
    samesay.model.load(b)
    [second] = set(kept()) - {first}
    let_go()
    samesay.model.load(c)
    assert (len(kept()), first.exists(), second.exists()) == (2, True, False)
    del in_use
    let_go()
    monkeypatch.setenv("SAMESAY_CACHE_MB", "0.001")
    (theirs := first.with_name("model.safetensors")).write_bytes(bytes(9999))
    samesay.model.load(b)
    assert kept() == [theirs]


def test_no_file_makes_way_for_one_that_will_not_be_written(tmp_path, kept, monkeypatch):
    model, draft = (tiny.write(tmp_path / name) for name in ("model", "draft"))
    samesay.model.load(model, quant="int4")
    let_go()
    in_use, before = samesay.model.load(model), kept()
    monkeypatch.setenv("SAMESAY_CACHE_MB", str(1.5 * max(path.stat().st_size for path in before) / 0.75e6))
    samesay.model.load(draft)
    assert kept() == before
    del in_use
    let_go()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    samesay.model.load(draft)
    assert kept() == before


def test_an_exports_damaged_side_file_is_noticed_once_its_weights_are_kept(tmp_path, kept, pretrained):
    samesay.model.export(pretrained(quant="int8"), out := tmp_path / "out")
    samesay.model.load(out)
    for path in out.glob("samesay-exact/*.safetensors"):
        path.write_bytes((whole := path.read_bytes())[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(samesay.CheckpointError, match="has changed since it was exported"):
        samesay.model.load(out)


def test_nothing_is_kept_of_files_that_changed_as_they_were_read(tmp_path, kept, monkeypatch):
    (link := tmp_path / "latest").symlink_to(tiny.write(tmp_path / "first"))
    second, fill = tiny.write(tmp_path / "second", tiny.weights(seed=1)), loading.fill
    monkeypatch.setattr(loading, "fill", lambda *given: link.unlink() or link.symlink_to(second) or fill(*given))
    samesay.model.load(link)
    assert not kept()


def test_a_folder_that_cannot_be_written_costs_only_a_warning(folder, tmp_path, kept, caplog):
    (tmp_path / "cache").write_text("")
    assert samesay.model.load(folder).fingerprint
    assert "The weights cannot be cached" in caplog.text
