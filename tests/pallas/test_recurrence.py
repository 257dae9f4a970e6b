"""The delta rule's kernels, interpreted and lowered."""

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from samesay.kernels import probe
from samesay.kernels.cpu.bindings import Native
from samesay.kernels.recurrence import DeltaShape
from samesay.kernels.reference import Reference
from samesay.kernels.tpu import Tpu
from tests.kernels import recurrent
from tests.pallas.helpers import assert_lowers

pytestmark = [pytest.mark.pallas, pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")]


def test_the_kernel_is_right_and_a_tokens_bits_do_not_depend_on_its_step(interpreted):
    recurrent.assert_close_to(Native("portable"), kernels := interpreted("bfloat16"))
    recurrent.assert_steps_do_not_matter(kernels)
    recurrent.assert_pages_can_be_reused_and_left_out(kernels)
    recurrent.assert_missing_pages_are_not_read(kernels)


@pytest.mark.long
def test_a_tokens_bits_do_not_depend_on_the_shapes(interpreted):
    recurrent.assert_padding_does_not_matter(interpreted("bfloat16"))
    recurrent.assert_page_size_does_not_matter(interpreted("bfloat16"))


@pytest.mark.long
@pytest.mark.parametrize(("taps", "page_size"), [(1, 16), (7, 2)])
def test_a_convolution_may_be_shorter_or_longer_than_a_page(interpreted, taps, page_size):
    kernels, options = interpreted("bfloat16"), {"shape": DeltaShape(1, 3, 3, 2, taps), "page_size": page_size}
    recurrent.assert_close_to(Reference(), kernels, **options)
    recurrent.assert_steps_do_not_matter(kernels, **options)


@pytest.mark.long
def test_heads_of_qwens_size_pass_the_probe(interpreted):
    assert probe.delta_rule(interpreted("bfloat16"), recurrent.QWEN3_NEXT._replace(key_heads=1, heads=2)).fault is None


@pytest.mark.long
def test_the_tpu_reads_no_memory_that_it_has_not_written():
    strict = Tpu("bfloat16", pltpu.InterpretParams(uninitialized_memory="nan"))
    recurrent.assert_close_to(Native("portable"), strict, shape=DeltaShape(1, 2, 8, 8, 4), page_size=19)


@pytest.mark.long
@pytest.mark.parametrize(
    "shape", [recurrent.QWEN3_5_SMALL, recurrent.QWEN3_NEXT, recurrent.ODD, DeltaShape(1, 1, 256, 512, 1)], ids=str
)
def test_the_kernel_lowers(interpreted, shape):
    arguments = recurrent.World(shape, page_size=64).arguments([(0, 0, 1)], tokens=512, seats=64)
    with jax.enable_x64(shape == recurrent.ODD):
        assert_lowers(interpreted("bfloat16"), recurrent.recur, *arguments)
