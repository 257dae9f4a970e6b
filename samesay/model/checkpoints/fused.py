"""Experts that a checkpoint has in one tensor. Each expert's slice is read as a tensor of its own."""

import dataclasses
import re

from samesay.errors import CheckpointError
from samesay.model.files.tensors import Tensors
from samesay.model.layers.slots import DOWN, GATE_UP, Slot

_FUSED = re.compile(rf"(?P<experts>.+\.experts)\.(?P<stack>{GATE_UP}|{DOWN})(?P<suffix>_\w+|)")
_OF_THE_WEIGHT = "", "_scale", "_scale_inv"


def unstack(tensors: Tensors, count: int) -> set[str]:
    """Gives each slice an entry, and returns the names of the stacks that were fused.

    `experts.down_proj` gives `experts.0.down_proj.weight` and so on, and `experts.down_proj_bias` gives `...bias`.
    """
    stacks = set()
    for found in filter(None, map(_FUSED.fullmatch, list(tensors.entries) if count else [])):
        (experts, stack, suffix), entry = found.groups(), tensors.entries[found[0]]
        if entry.shape[:1] != (count,):
            raise CheckpointError(
                f"{entry.path}: tensor {entry.name} has shape {entry.shape}, but the config has {count} experts"
            )
        part = f"weight{suffix}" if suffix in _OF_THE_WEIGHT else suffix[1:]
        tensors.unstack(found[0], [f"{experts}.{number}.{stack}.{part}" for number in range(count)])
        stacks.add(f"{experts}.{stack}")
    return stacks


def as_stored(slot: Slot, stacks: set[str]) -> Slot:
    """A slot under the names that `unstack` gave its tensors, if it gave any."""
    if slot.stack is None or slot.stack_name not in stacks:
        return slot
    (experts, _, stack), part = slot.stack_name.rpartition("."), "weight" if slot.split else "bias"
    shape = slot.shape[0] // slot.stack, *slot.shape[1:]
    return dataclasses.replace(slot, tensors={f"{experts}.{i}.{stack}.{part}": shape for i in range(slot.stack)})
