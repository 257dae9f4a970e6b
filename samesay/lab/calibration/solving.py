"""Quantises a model with GPTQ, in one pass over all the calibration windows at once, a block at a time, outside `jit`.

To correct drift the batch has every window twice. Its first half goes through the quantised matrices, and its second
through the unquantised ones, each of which is in memory only for its own product.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from tqdm import tqdm

from samesay.cache import Span, make_batch
from samesay.errors import CheckpointError, InputError
from samesay.kernels.interface import Count, Kernels
from samesay.kernels.padding import power_of_two
from samesay.kernels.segments import Segments
from samesay.lab.calibration.settings import Gptq
from samesay.model import CausalLM
from samesay.model.checkpoints.stored import Restored
from samesay.model.checkpoints.weights import Weights, fill
from samesay.model.layers import Lent, Step
from samesay.model.layers.slots import Slot
from samesay.model.parameters import parameters
from samesay.model.placement import Rounding, place
from samesay.quant import Matrix, gptq

_PAGE = 16
_MOST_ENERGY = 50_000  # that a token counts with, as a multiple of the median


def solve_model(
    weights: Weights | Restored,
    windows: Int[np.ndarray, "count length"],
    bits: int,
    settings: Gptq,
    kept: Collection[str],
) -> CausalLM:
    """The quantised model. The parameters named in `kept` stay as they are stored."""
    slots = {name: slot for name, slot in parameters(weights.empty) if _is_solved(slot) and name not in kept}
    in_int8 = {id(slots[name]) for name in most_sensitive(slots, len(weights.empty.blocks), settings.int8_share)}
    solved = set(map(id, slots.values()))
    with tqdm(desc="GPTQ", total=len(slots), unit="matrix", mininterval=2) as progress:
        solver = _Solver(weights, bits, settings, windows.shape[1], in_int8, progress.update)
        model = fill(weights.empty, lambda x: _Pending(solver, x) if id(x) in solved else weights.convert(x, "int4"))
        _run(model, np.tile(windows, (1 + settings.correct_drift, 1)), solver.open_block)
    return jax.tree.map(lambda leaf: leaf.solved if isinstance(leaf, _Pending) else leaf, model)


def most_sensitive(slots: dict[str, Slot], layers: int, share: float) -> list[str]:
    """The down projections that fit in this share of the slots' weights: of the last block, the first, and inwards."""

    def turn(name: str) -> int:
        layer = int(name.split(".")[1])
        return min(2 * (layers - 1 - layer), 2 * layer + 1)

    sizes = {name: math.prod(slot.shape) for name, slot in slots.items()}
    writers = (name for name, slot in slots.items() if slot.split and slot.split.kind == "inputs")
    names = sorted((name for name in writers if name.startswith("blocks.") and name.endswith(".down.weight")), key=turn)
    totals, most = itertools.accumulate(sizes[name] for name in names), round(share * sum(sizes.values()))
    return [name for name, total in zip(names, totals, strict=True) if total <= most]


@functools.partial(jax.jit, static_argnums=1)
def token_weights(x: Float[Array, "tokens inputs"], window: int | None) -> Float[Array, " tokens"]:
    """How much each token counts. One with massive activations is held down, or GPTQ would give up all others for it.

    With a `window`, each one's first token gets as much energy as all the rest, up to the weight of a whole window.
    That token is attention's sink: every later one reads its key and value.
    """
    energy = (x * x).sum(axis=1)
    most = _MOST_ENERGY * jnp.median(energy)
    weights = jnp.where((energy > most) & (most > 0), most / energy, 1)
    if window is None:
        return weights
    is_first = jnp.arange(len(x), dtype=jnp.int32) % window == 0
    first, others = (jnp.where(chosen, weights * energy, 0).sum() for chosen in (is_first, ~is_first))
    return weights * jnp.where(is_first, jnp.clip(others / jnp.where(first > 0, first, 1), 1, window), 1)


def _is_solved(slot: Slot) -> bool:
    return slot.split is not None and slot.split.quantised and not slot.split.sensitive


def _run(model: CausalLM, windows: np.ndarray, open_block: Callable[[], None]) -> None:
    count, width = len(windows), -(-windows.shape[1] // _PAGE)
    spans = [Span(tokens, 0, range(i * width, (i + 1) * width), 0) for i, tokens in enumerate(windows.tolist())]
    batch = jax.tree.map(jnp.asarray, make_batch(spans))

    def visit(layer: int, block: Any, x: Array, _: None, step: Step) -> tuple[Array, Lent | None]:
        spec, pages = model.specs[layer], count * width
        if spec.recurrent:  # which needs no page for whole windows
            nowhere = jnp.full_like(step.ragged.page_table, -1)
            step, pages = dataclasses.replace(step, ragged=dataclasses.replace(step.ragged, page_table=nowhere)), 1
        open_block()
        x, written = block(x, jax.tree.map(jnp.zeros_like, model.page_shapes(spec, pages, _PAGE, None)), step)
        return x, Lent.without_pages(written)

    model.hidden(None, batch, model.step_of(batch), visit)


@dataclasses.dataclass
class _Solver:
    """Quantises one matrix after another, each from its inputs."""

    weights: Weights | Restored
    bits: int
    settings: Gptq
    window: int
    in_int8: Collection[int]  # slots, by their ids
    count_one: Callable[[], object]
    _opens_block: bool = False  # the next matrix is the first of its block, and so makes the keys and values

    def open_block(self) -> None:
        self._opens_block = True

    def plain(self, slot: Slot, values: np.ndarray, x: Array, residual: Array | None) -> Matrix:
        """A matrix that is no stack. `x` and `residual` are those of the whole batch."""
        window, self._opens_block = self.window if self._opens_block else None, False
        aim, moments = aim_and_moments(values, x, residual, window, self.settings.correct_drift)
        self._check(slot, moments)
        if id(slot) in self.in_int8:
            return self._placed(slot, Matrix.from_rows("dense", [aim], slot.shape[1]))
        return self._placed(slot, self._solved(slot, aim, moments))

    def stack(self, slot: Slot, values: np.ndarray, inputs: list[np.ndarray]) -> Matrix:
        """Experts, which get different numbers of tokens, or none."""
        if id(slot) in self.in_int8:
            return self._placed(slot, Matrix.from_rows("dense", [jnp.asarray(values)], slot.shape[1]))
        parts = []
        for own, x in zip(np.split(values, len(inputs)), inputs, strict=True):
            x = np.pad(x, [(0, power_of_two(len(x) + 1) - len(x)), (0, 0)])
            self._check(slot, moments := gptq.second_moments(x))
            parts.append(self._solved(slot, own, moments).arrays)
        rows = [jnp.concatenate(arrays) for arrays in zip(*parts, strict=True)]
        return self._placed(slot, Matrix.from_rows("int4", rows, slot.shape[1]))

    def unquantised(self, slot: Slot, values: Any) -> Matrix:
        return place(self.weights.empty, slot, Matrix.from_rows("dense", [values], slot.shape[1]))

    def _solved(self, slot: Slot, values: Any, moments: Array) -> Matrix:
        damping, act_order = self.settings.damping, self.settings.act_order
        solved, factored = gptq.solve(values, moments, bits=self.bits, damping=damping, act_order=act_order)
        if not factored:
            raise InputError(f"GPTQ is unstable at {next(iter(slot.tensors))}; raise damping, or use more text")
        return solved

    def _placed(self, slot: Slot, matrix: Matrix) -> Matrix:
        placed = place(self.weights.empty, slot, matrix, Rounding("int8") if matrix.form == "dense" else None)
        self.count_one()
        return placed

    @staticmethod
    def _check(slot: Slot, moments: Array) -> None:
        if not jnp.isfinite(moments).all():
            raise CheckpointError(f"the input to {next(iter(slot.tensors))} is not finite on the calibration text")


@functools.partial(jax.jit, static_argnums=(3, 4))
def aim_and_moments(
    values: gptq.Weights, x: Array, residual: Array | None, window: int | None, is_doubled: bool
) -> tuple[gptq.Weights, gptq.Moments]:
    """The weights to round, and their inputs' moments. `window` is as for `token_weights`."""

    def halves(rows: Array) -> tuple[Array, Array]:
        own, exact = jnp.split(rows.astype(jnp.float32), 2)
        return own, exact - own

    own, drift = halves(x) if is_doubled else (x.astype(jnp.float32), None)
    factors = jnp.sqrt(token_weights(own, window))[:, None]
    moments = gptq.second_moments(own := own * factors)
    if drift is None:
        return values.astype(jnp.float32), moments
    carried = None if residual is None else halves(residual)[1] * factors
    return gptq.without_drift(values, moments, own, drift * factors, carried), moments


@dataclasses.dataclass
class _Pending:
    """Stands in for a matrix, and is solved when its input arrives. So each sees the errors of all before it."""

    solver: _Solver
    slot: Slot
    solved: Matrix | None = None

    def multiply(self, kernels: Kernels, x: Array, live: Count, residual: Array | None = None) -> Array:
        values = self.solver.weights.read(self.slot)
        self.solved = self.solver.plain(self.slot, values, x, residual)
        if not self.solver.settings.correct_drift:
            return self.solved.multiply(kernels, x, live, residual)
        return by_halves(kernels, (self.solved, self.solver.unquantised(self.slot, values)), x, residual)

    def multiply_by(self, kernels: Kernels, x: Array, segments: Segments) -> Array:
        """Sorting by expert has mixed the batch's halves, so both go through the quantised experts."""
        inputs = np.split(np.asarray(x), np.asarray(segments.starts)[1:])[:-1]
        self.solved = self.solver.stack(self.slot, self.solver.weights.read(self.slot), inputs)
        return self.solved.multiply_by(kernels, x, segments)

    def joined(self, parts: Array) -> Array:
        return parts

    def beside_outputs(self, values: Array) -> Array:
        return values

    all_outputs = beside_outputs


def by_halves(kernels: Kernels, matrices: tuple[Matrix, Matrix], x: Array, residual: Array | None) -> Array:
    """Each half of the rows times its own matrix."""
    half = len(x) // 2

    def product(matrix: Matrix, rows: slice) -> Array:
        y = matrix.multiply(kernels, x[rows], jnp.int32(half), None if residual is None else residual[rows])
        return y.astype(jnp.float32)

    return jnp.concatenate([product(matrices[0], slice(half)), product(matrices[1], slice(half, None))])
