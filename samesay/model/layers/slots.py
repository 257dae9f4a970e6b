"""Where a parameter comes from, and how it is shared out."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from samesay.kernels.interface import Kernels, Layout
from samesay.model.parallel.division import Axis, Division
from samesay.quant.by_head import ByHead


class Split(NamedTuple):
    """How a mesh cuts a matrix. `sharding.Share` describes the kinds; a "whole" one is neither cut nor quantised."""

    kind: Literal["outputs", "inputs", "gathered", "whole"]
    axes: tuple[Axis, ...] = ()  # of each of the parts that lie end to end along the side that is cut
    looked_up: bool = False  # it is only ever an embedding
    halves: tuple[int, int] | None = None  # each head's outputs for keys and for values, if it is laid out `ByHead`

    @property
    def quantised(self) -> bool:
        """Whether `quant` applies to it."""
        return self.kind != "whole" and self.halves is None

    def layout(self, kernels: Kernels) -> Layout:
        return kernels.layout if self.halves is None else ByHead(kernels.layout, *self.halves)

    @property
    def sensitive(self) -> bool:
        """An embedding or a head loses too much in fewer than eight bits."""
        return "vocabulary" in self.axes


BY_VOCABULARY = Split("gathered", ("vocabulary",))
LOOKED_UP = BY_VOCABULARY._replace(looked_up=True)  # for an embedding beside the model's first
GATE_UP, DOWN = "gate_up_proj", "down_proj"  # what transformers calls a layer's two stacks of experts


@dataclasses.dataclass(frozen=True)
class Slot:
    """Checkpoint tensors by name and shape, to be joined along their first axis."""

    tensors: dict[str, tuple[int, ...]]
    split: Split | None = None  # a vector has none: every device holds all of it
    stack: int | None = None  # as for a `Matrix`
    transposed: bool = False  # in the checkpoint, but not in `tensors`
    offset: float = 0  # to add to what the checkpoint holds
    stack_name: str = ""  # what transformers calls a stack of experts, or the one to which a stack of biases belongs
    fused: bool = False  # a stack that transformers reads only from one tensor, with an axis in front for the experts

    @property
    def stored(self) -> dict[str, tuple[int, ...]]:
        """The tensors that transformers reads for it, by name and shape."""
        turn = slice(None, None, -1 if self.transposed else 1)
        if not (self.fused and self.stack):
            return {name: shape[turn] for name, shape in self.tensors.items()}
        each = self.shape[0] // self.stack, *self.shape[1:]
        return {self.stack_name + ("" if self.split else "_bias"): (self.stack, *each[turn])}

    def apart(self, values: np.ndarray) -> list[np.ndarray]:
        """The `stored` tensors, as views of the slot's values."""
        if self.fused and self.stack:
            parts = [values.reshape(self.stack, -1, *values.shape[1:])]
        else:
            parts = np.split(values, np.cumsum([shape[0] for shape in self.tensors.values()])[:-1])
        return [part.swapaxes(-1, -2) if self.transposed else part for part in parts]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.tensors.values())
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    def own_shape(self, division: Division) -> tuple[int, int]:
        """The shape of what one device holds of the matrix, or of each in a stack, unless `invariant=False`."""
        (outputs, inputs), stack = self.shape, self.stack or 1
        if self.split is None or self.split.kind == "whole" or division.devices == 1:
            return outputs // stack, inputs
        if self.split.kind == "inputs":
            return -(-outputs // stack // division.devices), inputs
        return sum(division.cut(axis).each for axis in self.split.axes) // stack, inputs
