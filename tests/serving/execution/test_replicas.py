"""Data parallelism: one engine over the replicas along a mesh's axis "data"."""

import dataclasses
import os

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import samesay
from samesay import InputError, Sampling
from samesay.serving.config import ResolvedConfig
from samesay.serving.scheduling.router import Router
from samesay.serving.scheduling.sequence import Sequence
from tests import families, tiny
from tests.compiling import compilations

SAMPLING = Sampling(seed=1, max_tokens=24, ignore_eos=True)


def routed(router, prompts, loads=(0, 0, 0), salt=b""):
    return list(router.route([Sequence(list(x), len(x) - 1, 999, salt) for x in prompts], list(loads)))


@pytest.fixture
def router():
    return Router(ResolvedConfig(4, 50, 16, 64, 999, True, replicas=3))


def test_unrelated_prompts_go_to_the_least_busy_replica(router):
    assert routed(router, [[x] * 9 for x in range(6)], loads=(2, 0, 1)) == [1, 1, 2, 0, 1, 2]


def test_prompts_that_are_mostly_one_prefix_stay_together_until_their_replica_is_far_busier(router):
    first, second = ([[x] * 12 + [tail] * 5 for tail in range(3)] for x in (7, 8))
    assert routed(router, [x for pair in zip(first, second, strict=True) for x in pair]) == [0, 1] * 3
    assert routed(router, second[:1]) == [1]
    assert routed(router, second[:1], salt=b"another caller") == [0]
    assert routed(router, second[:1] * 6, loads=(0, 2, 0)) == [1, 1, 0, 0, 0, 0]


def test_a_short_common_prefix_does_not_herd_requests(router):
    assert routed(router, [[7] * 4 + [x] * 20 for x in range(6)]) == [0, 1, 2] * 2


def test_the_pools_of_all_replicas_must_fit_the_host(folder, pretrained, monkeypatch):
    pages, real = 1 << 12, os.sysconf
    room = 2 * pretrained().model.pool_shapes([pages], 16, None).nbytes // real("SC_PAGE_SIZE")
    monkeypatch.setattr(os, "sysconf", lambda name: room if name == "SC_PHYS_PAGES" else real(name))
    with pytest.raises(InputError, match=r"4096 pages for each of 3 replicas takes .* more than this machine has"):
        samesay.load(folder, mesh=Mesh(np.reshape(jax.devices()[:3], (3, 1)), ("data", "model")), num_pages=pages)


def results(replies):
    return [(reply.tokens, reply.logprobs, reply.record["outcome"]) for reply in replies]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 2), pytest.param((3, 1), marks=pytest.mark.long)])
def test_replicas_share_the_work_and_give_one_devices_bits(folder, pretrained, tmp_path, shape):
    mesh, limits = Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("data", "model")), {"max_step_tokens": 4}
    prompts = [[*tiny.tokens(32, index % 3), index] for index in range(9)]
    settings = [dataclasses.replace(SAMPLING, adapter="a" if index % 3 == 0 else None) for index in range(8)]
    settings.append(Sampling(beams=2, max_tokens=3))
    other, adapter = (
        samesay.model.load(tiny.write(tmp_path, tiny.weights(1))),
        families.random_adapter(pretrained().model),
    )
    with (
        samesay.load(folder, num_pages=16, **limits) as one,
        samesay.load(folder, mesh=mesh, num_pages=16, draft=folder, draft_tokens=2, **limits) as many,
    ):
        for engine in (one, many):
            engine.load_adapter("a", adapter)
        assert results(many.generate(prompts, settings)) == results(one.generate(prompts, settings))
        stats, loops = many.stats(), many._executor._replicas.loops
        assert min(loop.steps for loop in loops) > 0
        assert (stats.total_pages, stats.used_pages) == (16 * shape[0], 0)
        assert stats.cached_tokens >= 6 * 32
        assert stats.accepted_tokens > 0
        assert [set(loop.runner._cache.layers[0].devices()) for loop in loops] == list(map(set, mesh.devices))

        for engine in (one, many):
            engine.update_weights(other.model)
        assert results(many.generate(prompts, settings)) == results(one.generate(prompts, settings))
        many.generate(prompts[:1], SAMPLING)
        many.update_weights(pretrained().model)
        with compilations() as events:
            many.generate(prompts[:1], dataclasses.replace(SAMPLING, max_tokens=1))
        assert not events
        handle = many.submit([5], dataclasses.replace(SAMPLING, n=6, max_tokens=200))
        handle.cancel()
        assert {reply.finish_reason for reply in handle.result()} == {"cancelled"}
        assert many.stats().used_pages == 0
