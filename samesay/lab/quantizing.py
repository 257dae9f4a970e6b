"""Quantises a model for saving: by plain rounding, or by GPTQ on calibration text."""

import hashlib
import logging
import os
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from samesay import checks, forks
from samesay.errors import InputError
from samesay.lab.calibration import writing
from samesay.lab.calibration.settings import Gptq
from samesay.lab.calibration.solving import solve_model
from samesay.lab.windows import check_window, cut_windows
from samesay.model import Pretrained
from samesay.model.checkpoints.loading import Source, dtype_name
from samesay.model.checkpoints.weights import fill
from samesay.model.config import Config
from samesay.model.files.folder import Files
from samesay.quant import recipes
from samesay.quant.rounding import check_format

logger = logging.getLogger(__name__)


@jax.core.eval_context()
def quantize(
    model: str | os.PathLike[str],
    quant: str = "int4",
    *,
    bits: int | None = None,
    gptq: Gptq | None = None,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
) -> Pretrained:
    """A quantised model, for `samesay.model.save`. The full-precision one is never in memory as a whole.

    `bits` (3 or 4) and `gptq` apply to int4. Three-bit codes take as much room as four-bit ones. Without `gptq` the
    weights are plainly rounded; `gptq=Gptq()` is what `samesay quantize` does by default.
    """
    check_format(quant)
    if not isinstance(gptq, Gptq | None):
        raise InputError(f"gptq must be a samesay.lab.Gptq, but is {gptq!r:.80}")
    if quant != "int4" and (gptq or bits is not None):
        raise InputError(f"{'GPTQ' if gptq else 'bits'} applies to int4 only, but quant is {quant!r}")
    bits, dtype = 4 if bits is None else checks.integer("bits", bits, 3, 4), dtype_name(dtype)
    forks.check()
    files = Files(model, revision)
    source = Source(files)
    if gptq is None:
        return _rounded(source, quant, bits, dtype)
    if source.recipe and source.recipe["format"] == quant:
        raise InputError(
            f"{files.name} is already {quant}; for GPTQ, start from the unquantised model; or round with --no-gptq"
        )
    windows, origin = _calibration_text(source, gptq, dtype)
    weights = source.weights(dtype, quant)
    kept = {name for name, form in source.footprint(dtype).stored.items() if form == recipes.KEPT}
    solved = solve_model(weights, windows, bits, gptq, kept)
    digest = hashlib.sha256(windows.astype("<i4").tobytes()).hexdigest()[:32]
    recipe = recipes.rounding(quant, bits, source.recipe) | {
        "method": "gptq",
        **{name: getattr(gptq, name) for name in ("damping", "act_order", "correct_drift", "int8_share")},
        "calibration": {"windows": len(windows), "window": windows.shape[1], "tokens": digest, **origin},
    }
    return source.checkpoint.pretrained(solved, recipe, weights.former_names())


def _rounded(source: Source, quant: str, bits: int, dtype: str | None) -> Pretrained:
    weights = source.weights(dtype, quant)
    filled = fill(weights.empty, lambda slot: weights.convert(slot, quant, bits))
    return source.checkpoint.pretrained(filled, weights.finish(quant, bits), weights.former_names())


def _calibration_text(source: Source, gptq: Gptq, dtype: str | None) -> tuple[np.ndarray, dict[str, Any]]:
    """The windows of tokens, and what the recipe says of where they came from."""
    config, seed = source.checkpoint.config, gptq.seed or 0
    if gptq.text is not None:
        windows = cut_windows(source.checkpoint.tokenizer, config, gptq.text, gptq.window, gptq.windows, spread=True)
        _check_memory(config, windows.size, gptq)
        return windows, {}
    check_window(config, gptq.window)
    _check_memory(config, gptq.windows * gptq.window, gptq)
    logger.info("Loading the model in %s, to write its calibration text", writing.FORMAT)
    writer = _rounded(source, writing.FORMAT, 4, dtype)
    return writing.write_windows(writer, gptq.window, gptq.windows, seed), {"written": writing.description(seed)}


def _check_memory(config: Config, tokens: int, gptq: Gptq) -> None:
    """A block's widest activations are held for all the tokens at once."""
    widest = max(4 * config.intermediate, config.experts_used * (3 * config.expert_width + 2 * config.hidden))
    needed = 4 * tokens * (1 + gptq.correct_drift) * (widest + 4 * config.hidden)
    cure = "lower windows" + ", or turn correct_drift off" * gptq.correct_drift
    checks.memory(needed, f"calibrating on {tokens} tokens", cure)
