"""The layout of a matrix whose rows are looked up: an embedding."""

from typing import Literal, Protocol, runtime_checkable

from samesay.kernels.interface import Layout

Use = Literal["multiplied", "looked up", "both"]


@runtime_checkable
class Interleaving(Protocol):
    """A layout in which one row of some forms cannot be read without many others."""

    def for_lookups(self, form: str, use: Use) -> Layout | None:
        """A layout in which it can, or None if this one will do. For "both", the same kernels multiply by it."""


def layout_for(use: Use, layout: Layout, form: str) -> Layout:
    """How the kernels that have this `layout` keep a matrix that is put to this `use`."""
    if use == "multiplied" or not isinstance(layout, Interleaving):
        return layout
    return layout.for_lookups(form, use) or layout
