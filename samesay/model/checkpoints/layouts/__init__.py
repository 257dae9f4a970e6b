"""Readers of checkpoints that other libraries have quantised. docs/quantisation.md lists them."""

from collections.abc import Callable

from samesay.errors import CheckpointError
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.layouts import awq, bitsandbytes, compressed, fp8, gptq, mxfp4
from samesay.model.checkpoints.layouts.layout import Layout, Part
from samesay.model.files.fields import Fields

__all__ = ["Layout", "Part", "find"]

_METHODS: dict[str, Callable[[Fields, Checkpoint], Layout]] = {
    "awq": awq.Awq.of,
    "bitsandbytes": bitsandbytes.of,
    "compressed-tensors": compressed.CompressedTensors.of,
    "fbgemm_fp8": fp8.Fp8.of,
    "fp8": fp8.Fp8.of,
    "gptq": gptq.Gptq.of,
    "mxfp4": mxfp4.Mxfp4.of,
}
SETTINGS = "quantize_config.json"


def find(checkpoint: Checkpoint) -> Layout | None:
    """A checkpoint's layout, from its small files, or None if it is not quantised. An unknown one is refused."""
    inner, outer = checkpoint.fields.section("quantization_config"), checkpoint.files.fields(SETTINGS)
    if not inner.values:  # compressed-tensors' first releases had a name of their own for it
        inner = checkpoint.fields.section("compression_config")
    if not inner.values and not outer.values:
        return None
    for name in ("quant_method", "bits", "group_size", "checkpoint_format"):
        if None not in (inner.get(name), outer.get(name)) and inner.get(name) != outer.get(name):
            raise CheckpointError(f"{inner.source} and {outer.source} disagree on {name}")
    merged = {name: value for own in (inner, outer) for name, value in own.values.items() if value is not None}
    fields = Fields(merged, (outer if outer.values else inner).source)
    implied = "bitsandbytes" if merged.get("load_in_4bit") or merged.get("load_in_8bit") else "an unnamed method"
    method = fields.text("quant_method", "gptq" if outer.values or "desc_act" in merged else implied)
    if method not in _METHODS:
        raise CheckpointError(
            f"{fields.source}: checkpoints quantised with {method!r:.80} are not supported, only those with "
            f"{', '.join(_METHODS)}; load the unquantised model and set quant"
        )
    return _METHODS[method](fields, checkpoint)
