"""Readers of checkpoints that other libraries have quantised. docs/quantisation.md lists them."""

from collections.abc import Callable

from samesay.errors import CheckpointError
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.layouts.gptq import Gptq
from samesay.model.checkpoints.layouts.layout import Layout, Part
from samesay.model.files.fields import Fields

__all__ = ["Layout", "Part", "find"]

_METHODS: dict[str, Callable[[Fields, Checkpoint], Layout]] = {"gptq": Gptq.of}


def find(checkpoint: Checkpoint) -> Layout | None:
    """A checkpoint's layout, from its small files, or None if it is not quantised. An unknown one is refused."""
    inner, outer = checkpoint.fields.section("quantization_config"), checkpoint.files.fields("quantize_config.json")
    if not inner.values and not outer.values:
        return None
    for name in ("quant_method", "bits", "group_size", "checkpoint_format"):
        if None not in (inner.get(name), outer.get(name)) and inner.get(name) != outer.get(name):
            raise CheckpointError(f"{inner.source} and {outer.source} disagree on {name}")
    merged = {name: value for fields in (inner, outer) for name, value in fields.values.items() if value is not None}
    settings = Fields(merged, (outer if outer.values else inner).source)
    method = settings.text("quant_method", "gptq" if outer.values or "desc_act" in merged else "an unnamed method")
    if method not in _METHODS:
        raise CheckpointError(
            f"{settings.source}: checkpoints quantised with {method!r:.80} are not supported, only those with "
            f"{', '.join(_METHODS)}; load the unquantised model and set quant"
        )
    return _METHODS[method](settings, checkpoint)
