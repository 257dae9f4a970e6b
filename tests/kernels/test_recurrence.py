"""The delta rule's kernels. tests/pallas has the same checks of the GPU's and the TPU's."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import samesay
from samesay.cache import Span, make_batch
from samesay.kernels import probe
from samesay.kernels.cpu.bindings import Native
from samesay.kernels.recurrence import DeltaShape, StatePages, Trail
from samesay.kernels.reference import Reference
from samesay.kernels.xla import Xla, recurrence
from samesay.kernels.xla.shapes import SHAPES
from tests import families
from tests.kernels import recurrent
from tests.kernels.helpers import assert_same_bits
from tests.kernels.recurrent import World

XLA = Xla("float32", "cpu")


@dataclasses.dataclass(frozen=True)
class Tiled:
    """The xla kernel as an accelerator has it, with several sequences in a tile."""

    skips_padding: bool

    def recur(self, *arguments):
        shapes = dataclasses.replace(SHAPES["cpu"], sequences=3, skips_padding=self.skips_padding, sums_columns=True)
        return recurrence.delta_rule(shapes, *arguments)


def test_a_kernel_agrees_with_the_reference(kernels):
    recurrent.assert_close_to(Native("portable") if kernels == Reference() else Reference(), kernels)


@pytest.mark.long
@pytest.mark.parametrize(("taps", "page_size"), [(1, 16), (7, 2), (4, 1)])
def test_a_convolution_may_be_shorter_or_longer_than_a_page(kernels, taps, page_size):
    options = {"shape": DeltaShape(1, 3, 3, 2, taps), "page_size": page_size}
    recurrent.assert_close_to(Native("portable") if kernels == Reference() else Reference(), kernels, **options)
    recurrent.assert_steps_do_not_matter(kernels, **options)


def test_a_tokens_bits_do_not_depend_on_its_step(kernels):
    recurrent.assert_steps_do_not_matter(kernels)


def test_a_sequence_can_reuse_its_pages_and_do_without_some(kernels):
    recurrent.assert_pages_can_be_reused_and_left_out(kernels)


def test_a_missing_page_is_an_error_or_gives_nan(kernels):
    recurrent.assert_missing_pages_are_not_read(kernels, raises=isinstance(kernels, Native))


def test_native_bits_depend_on_neither_the_shapes_nor_the_threads(native, threads):
    recurrent.assert_padding_does_not_matter(native)
    recurrent.assert_page_size_does_not_matter(native)
    results = []
    for count in 1, 2, 7:
        threads(count)
        results.append(((world := World()).step(native, [(s, 0, 3 + 4 * s) for s in range(5)]), world.pages))
    assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.fused
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(XLA, id="xla", marks=pytest.mark.slow),
        pytest.param(Reference(), id="reference", marks=pytest.mark.long),
    ],
)
def test_xla_gives_a_token_the_same_bits_in_any_shape_of_step(backend):
    recurrent.assert_padding_does_not_matter(backend)
    recurrent.assert_steps_do_not_matter(backend)


@pytest.mark.fused
@pytest.mark.long
@pytest.mark.parametrize("backend", [XLA, Reference()], ids=["xla", "reference"])
def test_xla_gives_a_token_the_same_bits_in_pages_of_any_size(backend):
    recurrent.assert_page_size_does_not_matter(backend)


@pytest.mark.fused
@pytest.mark.parametrize(
    "skips_padding", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.long)]
)
def test_sequences_that_share_a_tile_keep_their_own_bits(skips_padding):
    recurrent.assert_close_to(Native("portable"), kernels := Tiled(skips_padding))
    recurrent.assert_steps_do_not_matter(kernels)
    recurrent.assert_pages_can_be_reused_and_left_out(kernels)
    recurrent.assert_missing_pages_are_not_read(kernels)


@pytest.mark.slow
def test_xla_takes_no_turn_for_a_seat_that_is_empty():
    turns = []

    def advance(matrices, turn, lengths):
        jax.debug.callback(lambda lengths: turns.append(lengths.tolist()), lengths)
        return matrices, turn.values

    class Counted:
        def recur(self, *arguments):
            return recurrence.delta_rule(dataclasses.replace(SHAPES["cpu"], sequences=2), *arguments, advance)

    World(page_size=19).step(Counted(), [(0, 2, 3), (1, 7, 7), (2, 17, 40), (3, 0, 5)], seats=200)
    jax.effects_barrier()
    assert sorted(turns) == sorted([[16, 5], [3, 0], [16, 0], [3, 0], [2, 0], [3, 0]])


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Native("portable"), XLA], ids=["native", "xla"])
def test_the_kernel_neither_copies_the_pools_nor_holds_a_state_for_each_seat(backend):
    world = World(DeltaShape(2, 4, 64, 64, 4))
    rule, x, pages, *batch = world.arguments([(0, 0, 1)], tokens=8, seats=500)
    pages = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1000, *x.shape[1:]), x.dtype), pages)
    step = jax.jit(recurrent.recur.__wrapped__, static_argnums=0, donate_argnums=3)
    memory = step.lower(backend, rule, x, pages, *batch).compile().memory_analysis()
    sizes = [4 * x.size for x in jax.tree.leaves(pages)]
    assert memory.alias_size_in_bytes == sum(sizes)
    assert memory.temp_size_in_bytes < min(sizes) / 8


@pytest.mark.parametrize(
    "name", [pytest.param("portable", marks=pytest.mark.slow), pytest.param("xla", marks=pytest.mark.long)]
)
def test_a_models_step_has_its_states_in_place(tmp_path, monkeypatch, name):
    monkeypatch.setenv("SAMESAY_KERNELS", name)
    model = samesay.model.load(families.write(tmp_path, "qwen3_5_text")).model
    cache, batch = jax.eval_shape(lambda: model.empty_cache(7001)), make_batch([Span([1, 2, 3], 15, [4, 9])])
    compiled = jax.jit(samesay.model.forward, donate_argnums=1).lower(model, cache, batch).compile()
    sizes, memory = [x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)], compiled.memory_analysis()
    assert memory.alias_size_in_bytes == sum(sizes)
    assert memory.temp_size_in_bytes < min(sizes) / 4
    assert not re.search(r"f32\[7001,[\d,]+\]\S* (copy|transpose)\(", compiled.as_text())


@jax.tree_util.register_static
class RunningSum:
    def start(self):
        return (jnp.zeros(2, jnp.float32),)

    def __call__(self, state, x):
        return (state[0] + x,), state[0] + x


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Native("portable"), XLA], ids=["native", "xla"])
def test_a_rule_of_ones_own_is_scanned(backend):
    x, pages = np.arange(14, dtype=np.float32).reshape(7, 2), StatePages.empty(RunningSum().start(), 2, 4, 2)
    for start, end in (0, 3), (3, 7):
        batch = np.int32([0, end - start]), np.arange(start, start + 4, dtype=np.int32), np.int32([[3, 0, 2, 1]])
        sums, pages = recurrent.recur(backend, RunningSum(), x[start : start + 4], pages, *batch)
        assert_same_bits(np.asarray(sums)[: end - start], x.cumsum(axis=0)[start:end])


@dataclasses.dataclass(frozen=True)
class Planted:
    """The native kernel, but one rounding off for a token that is alone or that follows a log; or with no decay."""

    fault: str

    def recur(self, rule, x, pages, trail: Trail):
        rule = dataclasses.replace(rule, decay_log=rule.decay_log - 9) if self.fault == "decay" else rule
        y, pages = Native("portable").recur(rule, x, pages, trail)
        strikes = {"alone": len(x) == 1, "logged": (len(x) > 1) & (trail.logged[1:2] == 1).any()}.get(self.fault, False)
        return jnp.where(strikes, jnp.nextafter(y, jnp.inf), y), pages


@pytest.mark.parametrize(
    ("fault", "accurate", "invariant"),
    [
        pytest.param("", True, True, marks=pytest.mark.long),
        pytest.param("logged", True, False, marks=pytest.mark.slow),
        pytest.param("alone", True, False, marks=pytest.mark.long),
        pytest.param("decay", False, True, marks=pytest.mark.long),
    ],
)
def test_the_probe_finds_a_planted_fault(fault, accurate, invariant):
    verdict = probe.delta_rule(Planted(fault), DeltaShape(1, 2, 8, 8, 2))
    assert (verdict.accurate, verdict.invariant) == (accurate, invariant)


@pytest.mark.fused
@pytest.mark.long
@pytest.mark.parametrize("shape", [DeltaShape(3, 6, 10, 7, 4), DeltaShape(1, 1, 1, 1, 1), recurrent.QWEN3_NEXT])
def test_xla_passes_the_probe(shape):
    assert probe.delta_rule(XLA, shape).fault is None
