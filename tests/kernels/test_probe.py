"""The probe, on kernels that have one sum planted in another order."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from samesay.kernels import probe
from samesay.kernels.cpu.bindings import Native
from samesay.kernels.interface import Kernels, Weights
from samesay.kernels.segments import Segments
from samesay.kernels.xla import Xla
from samesay.kernels.xla.shapes import SHAPES


@dataclasses.dataclass(frozen=True)
class Planted:
    """Rounds as an accelerator does. One operation sums in another order when it has `least` to `most` rows."""

    base: Kernels
    operation: str = ""
    least: int = 0
    most: int = 0
    dtype: str = "bfloat16"

    def __getattr__(self, name):
        return getattr(self.base, name)

    def _strikes(self, operation, x):
        return operation == self.operation and self.least <= len(x) <= self.most

    def _in_halves(self, operation, product, x):
        first = jnp.arange(x.shape[1])[None] < x.shape[1] // 2
        if not self._strikes(operation, x):
            return product(x)
        return product(jnp.where(first, x, 0)) + product(jnp.where(first, 0, x))

    def matmul(self, x, weights, live, residual=None):
        return self._in_halves(weights.form, lambda x: self.base.matmul(x, weights, live), x) + residual

    def grouped_matmul(self, x, stack, segments):
        return self._in_halves("grouped", lambda x: self.base.grouped_matmul(x, stack, segments), x)

    def rms_norm(self, x, weight, epsilon, live, centred=False):
        turn = 37 * self._strikes("layer norm" if centred else "norm", x)
        normed = self.base.rms_norm(jnp.roll(x, turn, 1), jnp.roll(weight, turn), epsilon, live, centred)
        return jnp.roll(normed, -turn, 1).astype(self.dtype)

    def attention(self, qkv, pages, ragged, scores):
        if self._strikes("attention", qkv):  # every head is read backwards
            backwards = self.base.from_pages(pages, qkv.shape[2])
            backwards = backwards.at[..., : qkv.shape[2]].set(backwards[..., qkv.shape[2] - 1 :: -1])
            attended, _ = self.base.attention(qkv[..., ::-1], self.base.to_pages(backwards), ragged, scores)
            return attended[..., ::-1].astype(self.dtype), self.base.attention(qkv, pages, ragged, scores)[1]
        attended, pages = self.base.attention(qkv, pages, ragged, scores)
        return attended.astype(self.dtype), pages

    def logprobs(self, logits, tokens, wanted, capacity, live):
        found = self.base.logprobs(logits, tokens, wanted, capacity, live)
        if not self._strikes("logprobs", logits):
            return found
        backwards = self.base.logprobs(logits[:, ::-1], logits.shape[1] - 1 - tokens, wanted, capacity, live)
        return found._replace(chosen=backwards.chosen)

    def route(self, logits, bias, routing, live):
        if bias is not None or not self._strikes("routing", logits):
            return self.base.route(logits, bias, routing, live)
        chosen, shares = self.base.route(jnp.roll(logits, 7, 1), None, routing, live)
        return (chosen - 7) % logits.shape[1], shares


PROBES = {form: (probe.matmul, form, "bfloat16") for form in ("dense", "int8", "int4", "nf4")} | {
    "grouped": (probe.grouped_matmul, "dense", "bfloat16"),
    "norm": (probe.small_operations, "bfloat16", 64),
    "layer norm": (probe.small_operations, "bfloat16", 64),
    "attention": (probe.attention, "bfloat16", "bfloat16", 4, 2, 64),
    "logprobs": (probe.sampling,),
    "routing": (probe.routing,),
}
# Each in the smallest batch and in the others; and each matmul in tiles of one height that lies between.
PLANTS = [(name, *rows) for name in PROBES for rows in [(1, 1), (2, 1000)]]
PLANTS += [("dense", 17, 32), ("int8", 33, 64), ("int4", 65, 128), ("nf4", 129, 256)]


def verdict(name, *planted):
    function, *arguments = PROBES[name]
    return function(Planted(Native("portable"), *planted), *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBES)
def test_it_passes_a_sound_kernel_and_catches_every_changed_order_of_a_sum(name):
    assert len(PLANTS) == 24
    assert verdict(name).fault is None
    for plant in [plant for plant in PLANTS if plant[0] == name]:
        assert verdict(name, *plant).fault == "a row's bits depend on the rows or the code beside it", plant


@dataclasses.dataclass(frozen=True)
class Fusible(Native):
    """Its bits are the same in any batch, but XLA can fuse its last product with a sum that follows."""

    def soft_cap(self, x, cap, live):
        return super().soft_cap(x / cap, 1.0, live) * cap


@pytest.mark.slow
@pytest.mark.fused
def test_it_catches_a_kernel_that_changes_inside_a_users_jit():
    found = probe.small_operations(Fusible("portable"), "float32", 64)
    assert (found.accurate, found.invariant) == (True, False)


@dataclasses.dataclass(frozen=True)
class Constant(Xla):
    def matmul(self, x, weights, live, residual=None):
        return jnp.full((len(x), weights.outputs), 7.0)


def test_it_catches_wrong_values_from_xla():
    assert not probe.matmul(Constant("float32", "cpu"), "dense", "float32", 8, 8, (1,)).accurate


@pytest.mark.parametrize(
    "chip", [pytest.param(chip, marks=getattr(pytest.mark, "slow" if chip == "gpu" else "long")) for chip in SHAPES]
)
def test_the_shapes_that_xla_is_given_on_each_chip_give_the_right_values(chip):
    kernels = Xla("bfloat16", chip)
    assert probe.matmul(kernels, "int4", "bfloat16", heights=(1,)).accurate
    assert probe.grouped_matmul(kernels, "dense", "bfloat16").accurate
    assert probe.attention(kernels, "int8", "bfloat16", 4, 2, 80).accurate


@pytest.mark.long
@pytest.mark.fused
@pytest.mark.parametrize("extra", [{"sinks": True}, {"latent": 72}], ids=["sinks", "latent"])
def test_xlas_attention_passes_with_sinks_and_with_a_latent(extra):
    assert probe.attention(Xla("bfloat16", "cpu"), "bfloat16", "bfloat16", 5, 1, 16, **extra).fault is None


def test_xla_gives_sequences_that_share_an_adapter_one_tile():
    stack = Weights("dense", (jnp.zeros((2, 1000, 16)),), 1000, (16,))
    segments = Segments(jnp.arange(65), jnp.zeros(64, jnp.int32))
    traced = jax.make_jaxpr(lambda x: Xla("float32", "gpu").grouped_matmul(x, stack, segments))(jnp.zeros((64, 16)))
    assert max(len(x.aval.shape) == 2 and x.aval.shape[0] for step in traced.eqns for x in step.outvars) == 2 * 128


@dataclasses.dataclass(frozen=True)
class ByPlace(Native):
    def matmul(self, x, weights, live, residual=None):
        return super().matmul(x, weights, live).at[20, -1].multiply(1 + 2.0**-22)


def test_it_catches_a_product_that_depends_on_its_place_in_a_tile():
    found = [probe.places(kind("portable"), "int8", "float32", 70, 100, 32).invariant for kind in (Native, ByPlace)]
    assert found == [True, False]
