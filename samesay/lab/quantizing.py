"""Quantises a model for saving: by plain rounding, or by GPTQ on calibration text."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array
from tqdm import tqdm

from samesay import checks, forks
from samesay.cache import Span, make_batch
from samesay.errors import CheckpointError, InputError
from samesay.kernels.interface import Count, Kernels
from samesay.kernels.padding import power_of_two
from samesay.kernels.segments import Segments
from samesay.lab.windows import cut_windows
from samesay.model import CausalLM, Pretrained
from samesay.model.checkpoints import stored
from samesay.model.checkpoints.loading import Source, dtype_name
from samesay.model.checkpoints.weights import Weights, fill
from samesay.model.files.folder import Files
from samesay.model.layers import Lent, Step
from samesay.model.layers.slots import Slot
from samesay.model.parameters import parameters
from samesay.model.placement import place
from samesay.quant import Matrix, gptq, recipes
from samesay.quant.rounding import check_format

_PAGE = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gptq:
    """GPTQ's settings.

    Attributes:
        text: Calibration text, of the kind that the model will see.
        window: Tokens in each piece of it.
        windows: The most pieces to use. They are spread evenly over the text.
        damping: More makes the result follow the calibration text less closely.
        act_order: Rounds the inputs with the most energy first.
    """

    text: str = dataclasses.field(repr=False)
    window: int = 512
    windows: int = 64
    damping: float = 0.01
    act_order: bool = True

    def __post_init__(self) -> None:
        checked = {
            "window": checks.integer("window", self.window, 2),
            "windows": checks.integer("windows", self.windows, 1),
            "damping": checks.real("damping", self.damping, "above 0", lambda x: x > 0),
            "act_order": checks.flag("act_order", self.act_order),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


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

    `bits` (3 or 4) and `gptq` apply to int4. Three-bit codes take as much room as four-bit ones.
    """
    check_format(quant)
    if not isinstance(gptq, Gptq | None):
        raise InputError(f"gptq must be a samesay.lab.Gptq, but is {gptq!r:.80}")
    if quant != "int4" and (gptq or bits is not None):
        raise InputError(f"{'GPTQ' if gptq else 'bits'} applies to int4 only, but quant is {quant!r}")
    bits, dtype = 4 if bits is None else checks.integer("bits", bits, 3, 4), dtype_name(dtype)
    forks.check()
    files = Files(model, revision)
    checkpoint = (source := Source(files)).checkpoint
    if gptq and source.recipe and source.recipe["format"] == quant:
        raise InputError(f"{files.name} is already {quant}; for GPTQ, start from the unquantised model")
    if gptq is None:
        weights = source.weights(dtype, quant)
        filled = fill(weights.empty, lambda slot: weights.convert(slot, quant, bits))
        recipe = weights.finish(quant, bits)
    else:
        windows = cut_windows(
            checkpoint.tokenizer, checkpoint.config, gptq.text, gptq.window, gptq.windows, spread=True
        )
        # A block's widest activations are held for all the tokens at once.
        config = checkpoint.config
        widest = max(3 * config.intermediate, config.experts_used * (3 * config.expert_width + 2 * config.hidden))
        needed = 4 * windows.size * (widest + 4 * config.hidden)
        checks.memory(needed, f"calibrating on {windows.size} tokens", "lower windows")
        weights = source.weights(dtype, quant)
        kept = {name for name, form in source.footprint(dtype).stored.items() if form == recipes.KEPT}
        filled = _calibrate(weights, windows, bits, gptq, kept)
        digest = hashlib.sha256(windows.astype("<i4").tobytes()).hexdigest()[:32]
        calibration = {"windows": len(windows), "window": windows.shape[1], "tokens": digest}
        recipe = recipes.rounding(quant, bits, source.recipe)
        recipe |= {"method": "gptq", "damping": gptq.damping, "act_order": gptq.act_order, "calibration": calibration}
    return checkpoint.pretrained(filled, recipe, weights.former_names())


@dataclasses.dataclass
class _Pending:
    """Stands in for a matrix, and is solved when its input arrives. So each sees the errors of all before it."""

    solve: Callable[[list[Array]], Matrix]  # from the input of each matrix in a stack
    solved: Matrix | None = None

    def multiply(self, kernels: Kernels, x: Array, live: Count, residual: Array | None = None) -> Array:
        self.solved = self.solve([x])
        return self.solved.multiply(kernels, x, live, residual)

    def multiply_by(self, kernels: Kernels, x: Array, segments: Segments) -> Array:
        self.solved = self.solve(list(map(jnp.asarray, np.split(np.asarray(x), np.asarray(segments.starts)[1:])[:-1])))
        return self.solved.multiply_by(kernels, x, segments)

    def joined(self, parts: Array) -> Array:
        return parts

    def beside_outputs(self, values: Array) -> Array:
        return values

    all_outputs = beside_outputs


def _calibrate(
    weights: Weights | stored.Restored, windows: np.ndarray, bits: int, settings: Gptq, kept: set[str]
) -> CausalLM:
    """Quantises the model with GPTQ, in one pass over all the windows at once, a block at a time, outside `jit`.

    The parameters named in `kept` stay as they are stored.
    """
    spared = {id(slot) for name, slot in parameters(weights.empty) if name in kept}

    def is_solved(slot: Slot) -> bool:
        return slot.split is not None and not slot.split.sensitive and slot.split.quantised and id(slot) not in spared

    def solve_one(slot: Slot, matrix: np.ndarray, x: Array) -> Matrix:
        if slot.stack:  # whose experts get different numbers of tokens, or none; and must keep their inputs in order
            x = jnp.asarray(
                np.pad(x, [(0, power_of_two(len(x) + 1) - len(x)), (0, 0)]) if len(x) else np.eye(x.shape[1], dtype="f")
            )
        if not jnp.isfinite(moments := gptq.second_moments(x)).all():
            raise CheckpointError(f"the input to {next(iter(slot.tensors))} is not finite on the calibration text")
        act_order = settings.act_order and not slot.stack
        solved, factored = gptq.solve(matrix, moments, bits=bits, damping=settings.damping, act_order=act_order)
        if not factored:
            raise InputError(f"GPTQ is unstable at {next(iter(slot.tensors))}; raise damping, or use more text")
        return solved

    def solve(slot: Slot, inputs: list[Array]) -> Matrix:
        matrices = np.split(weights.read(slot), len(inputs))
        parts = [solve_one(slot, *pair) for pair in zip(matrices, inputs, strict=True)]
        rows = [jnp.concatenate(arrays) for arrays in zip(*(part.arrays for part in parts), strict=True)]
        progress.update()
        return place(weights.empty, slot, Matrix.from_rows("int4", rows, slot.shape[1], parts[0].order))

    def value_of(slot: Slot) -> Any:
        return _Pending(lambda inputs: solve(slot, inputs)) if is_solved(slot) else weights.convert(slot, "int4")

    model = fill(weights.empty, value_of)
    count, width = len(windows), -(-windows.shape[1] // _PAGE)
    spans = [Span(tokens, 0, range(i * width, (i + 1) * width), 0) for i, tokens in enumerate(windows.tolist())]
    batch = jax.tree.map(jnp.asarray, make_batch(spans))
    step = model.step_of(batch)

    def visit(layer: int, block: Any, x: Array, _: None, step: Step) -> tuple[Array, Lent | None]:
        spec, pages = model.specs[layer], count * width
        if spec.recurrent:  # which needs no page for whole windows
            nowhere = jnp.full_like(step.ragged.page_table, -1)
            step, pages = dataclasses.replace(step, ragged=dataclasses.replace(step.ragged, page_table=nowhere)), 1
        x, written = block(x, jax.tree.map(jnp.zeros_like, model.page_shapes(spec, pages, _PAGE, None)), step)
        return x, Lent.without_pages(written)

    with tqdm(
        desc="GPTQ", total=sum(map(is_solved, jax.tree.leaves(weights.empty))), unit="matrix", mininterval=2
    ) as progress:
        model.hidden(None, batch, step, visit)
    return jax.tree.map(lambda leaf: leaf.solved if isinstance(leaf, _Pending) else leaf, model)
