"""Where a parameter comes from, and how it is shared out."""

import dataclasses
from typing import Literal, NamedTuple

from samesay.model.parallel.division import Axis, Division


class Split(NamedTuple):
    """How a mesh cuts a matrix. `sharding.Share` describes the kinds; a "whole" one is neither cut nor quantised."""

    kind: Literal["outputs", "inputs", "gathered", "whole"]
    axes: tuple[Axis, ...] = ()  # of each of the parts that lie end to end along the side that is cut

    @property
    def sensitive(self) -> bool:
        """An embedding or a head loses too much in fewer than eight bits."""
        return "vocabulary" in self.axes


BY_VOCABULARY = Split("gathered", ("vocabulary",))


@dataclasses.dataclass(frozen=True)
class Slot:
    """Checkpoint tensors by name and shape, to be joined along their first axis."""

    tensors: dict[str, tuple[int, ...]]
    split: Split | None = None  # a vector has none: every device holds all of it
    stack: int | None = None  # as for a `Matrix`
    transposed: bool = False  # in the checkpoint, but not in `tensors`
    offset: float = 0  # to add to what the checkpoint holds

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
