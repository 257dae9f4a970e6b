"""Settings that several layouts have."""

from samesay.errors import CheckpointError
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.layouts.grids import Cell
from samesay.model.files.fields import Fields


def modules(settings: Fields, name: str, checkpoint: Checkpoint) -> tuple[str, ...]:
    """A list of modules, under the checkpoint's names for them and under the layers'."""
    found = [] if settings.get(name) is None else settings.get(name)
    if not isinstance(found, list) or not all(isinstance(x, str) for x in found):
        raise CheckpointError(f"{settings.source}: {name} must be a list of names, but is {found!r:.80}")
    own = (checkpoint.family.tensor_name(f"{module}.weight") for module in found if not module.startswith("re:"))
    return tuple(dict.fromkeys([*found, *(tensor.removesuffix(".weight") for tensor in own if tensor)]))


def group_size(settings: Fields, default: int | None = None) -> int | None:
    """How many inputs share a scale, or None for a whole row."""
    return None if settings.get("group_size") == -1 else settings.count("group_size", default)


def block(settings: Fields, name: str) -> Cell:
    found = settings.get(name)
    if not isinstance(found, list) or len(found) != 2 or not all(type(x) is int and 0 < x < 2**31 for x in found):
        raise CheckpointError(f"{settings.source}: {name} must be two positive integers, but is {found!r:.80}")
    return found[0], found[1]
