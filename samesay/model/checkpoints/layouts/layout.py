"""What a reader of quantised tensors provides."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from samesay.model.files.tensors import Tensors
from samesay.model.layers.slots import Slot
from samesay.quant import Matrix


def is_projection(slot: Slot) -> bool:
    """Whether a slot is a projection, and not an embedding, a head, a router or a vector."""
    return slot.split is not None and slot.split.kind in ("inputs", "outputs")


class Part(NamedTuple):
    """One of the tensors that a slot joins, as an unquantised checkpoint would have it."""

    name: str
    shape: tuple[int, ...]  # (outputs, inputs) for a matrix, even if it is `transposed` in such a checkpoint
    transposed: bool
    is_projection: bool
    dtype: str = "float32"  # to which it will be rounded if it is widened; `read` may do that at once, to save memory

    @classmethod
    def all_of(cls, slot: Slot) -> list["Part"]:
        return [cls(name, shape, slot.transposed, is_projection(slot)) for name, shape in slot.tensors.items()]

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    def is_among(self, modules: Sequence[str]) -> bool:
        """Whether a list of modules has this one or one that it is in, by its whole name or a piece of that."""
        return any(f".{module.strip('.')}." in f".{self.module}." for module in modules)

    def has_any(self, words: Sequence[str]) -> bool:
        return any(word in self.module for word in words)


class Layout(Protocol):
    """A way to store quantised matrices. It reads one at a time; `Weights` joins, rounds and places them."""

    @property
    def recipe(self) -> dict[str, Any]:
        """As `recipes.imported` makes it."""

    def form(self, part: Part) -> str:
        """The form that `read` is expected to give a matrix, from the settings alone; "dense" if it is not held."""

    def holds(self, tensors: Tensors, part: Part) -> bool:
        """Whether a matrix is stored quantised. If not, it is read as floats."""

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        """Checks the headers of a held matrix's tensors, and names them."""

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        """A held matrix in plain rows of NumPy: in a form that has its values exactly, or else dense in float32."""

    @property
    def file_stem(self) -> str | None:
        """What the weights' file may be called, beside model.safetensors."""
        return None

    @property
    def unapplied(self) -> Sequence[str]:
        """What else the checkpoint asks to have quantised, which samesay does not: "activations" or "KV cache"."""
        return ()

    def quantises(self, part: Part) -> bool:
        """Whether a matrix is expected to be stored quantised. It matters only if the recipe has a format."""
        return self.form(part) != "dense"

    def expects_to_widen(self, slot: Slot) -> bool:
        return self.expected_form(slot) == "dense" and any(map(self.quantises, Part.all_of(slot) if slot.split else ()))

    def expected_form(self, slot: Slot) -> str:
        """The form that a slot is expected to have once it is loaded with no `quant`. No tensor is looked at."""
        forms = {self.form(part) for part in Part.all_of(slot)} if slot.split and not slot.split.halves else {"dense"}
        return forms.pop() if len(forms) == 1 else "dense"
