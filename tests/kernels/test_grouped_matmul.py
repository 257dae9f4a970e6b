import pytest

from samesay.kernels import probe
from samesay.kernels.quantised import IMPORTED
from tests.kernels.helpers import assert_adapters_do_not_depend_on_each_other


@pytest.mark.parametrize(
    "form", ["dense", "int8", "int4", "nf4", *(pytest.param(form, marks=pytest.mark.long) for form in sorted(IMPORTED))]
)
def test_native_matches_the_reference_and_a_row_does_not_depend_on_its_batch(native, form):
    verdict = probe.grouped_matmul(native, form, "bfloat16", 70, 128)
    tolerance = {"int4": 1e-2, "q4_1": 1e-2, "mxfp4": 1e-2, "nf4": 2e-3, "nf4_f32": 2e-3}.get(form, 1e-4)
    assert (verdict.error < tolerance, verdict.invariant) == (True, True)


@pytest.mark.fused
def test_a_segment_does_not_depend_on_the_others_or_on_zeros_that_pad_its_matrix(kernels):
    assert_adapters_do_not_depend_on_each_other(kernels)
