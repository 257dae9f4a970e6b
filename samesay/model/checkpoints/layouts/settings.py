"""Settings that several layouts have."""

import re

from samesay.errors import CheckpointError
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.layouts.grids import Cell
from samesay.model.files.fields import Fields

_LEFT_OUT = re.compile(r"-:\.\*(\w+)\.\*")


def modules(settings: Fields, name: str, checkpoint: Checkpoint) -> tuple[str, ...]:
    """A list of modules, under the checkpoint's names for them and under the layers'."""
    found = [] if settings.get(name) is None else settings.get(name)
    if not isinstance(found, list) or not all(isinstance(x, str) for x in found):
        raise CheckpointError(f"{settings.source}: {name} must be a list of names, but is {found!r:.80}")
    own = (checkpoint.family.tensor_name(f"{module}.weight") for module in found if not module.startswith("re:"))
    return tuple(dict.fromkeys([*found, *(tensor.removesuffix(".weight") for tensor in own if tensor)]))


def left_out(settings: Fields) -> tuple[str, ...]:
    """The words in the names of modules that GPTQModel's `dynamic` leaves as floats. Its other changes are refused.

    Only estimates need these, so patterns that are more than a word are passed over.
    """
    dynamic = settings.section("dynamic")
    for pattern, own in dynamic.values.items():
        if own and not pattern.startswith("-:"):
            raise CheckpointError(
                f"{settings.source}: dynamic is {dynamic.values!r:.80}, but it may only leave modules unquantised"
            )
    return tuple(found[1] for found in map(_LEFT_OUT.fullmatch, dynamic.values) if found)


def group_size(settings: Fields, default: int | None = None) -> int | None:
    """How many inputs share a scale, or None for a whole row."""
    return None if settings.get("group_size") == -1 else settings.count("group_size", default)


def block(settings: Fields, name: str) -> Cell:
    found = settings.get(name)
    if not isinstance(found, list) or len(found) != 2 or not all(type(x) is int and 0 < x < 2**31 for x in found):
        raise CheckpointError(f"{settings.source}: {name} must be two positive integers, but is {found!r:.80}")
    return found[0], found[1]
