"""The projections of a model that an adapter can change."""

from collections.abc import Iterable
from typing import Any

from samesay.errors import InputError
from samesay.model.causal import CausalLM
from samesay.model.layers import Router
from samesay.model.layers.slots import Slot
from samesay.model.parameters import linears

Shapes = dict[str, tuple[int, ...]]  # (outputs, inputs) by name, and for a stack with the number of experts in front


def of_slot(slot: Slot) -> Shapes:
    """The projections that lie side by side in one of the layers' matrices. A stack of experts is one."""
    if slot.stack is None:
        return {name.removesuffix(".weight"): shape for name, shape in slot.tensors.items()}
    return {slot.stack_name: (slot.stack, slot.shape[0] // slot.stack, slot.shape[1])}


def adaptable(model: CausalLM) -> tuple[Shapes, Shapes]:
    """The projections of attention and of plain MLPs; and the stacks of experts, with their routers."""
    blank = model.blank()
    in_blocks, plain, mixed = set(map(id, linears(blank.blocks))), [], []
    for layer in linears(blank):
        if isinstance(layer, Router) or layer.matrix.stack:
            mixed.append(layer.matrix)
        elif layer.split.kind in ("inputs", "outputs") or id(layer) in in_blocks:
            plain.append(layer.matrix)
    return _of_slots(plain), _of_slots(sorted(mixed, key=_as_it_runs))


def targeted(model: CausalLM, targets: tuple[str, ...] | None) -> Shapes:
    """The projections whose names end in the `targets`. A stack is one only for a target that says "experts"."""
    plain, mixed = adaptable(model)
    if targets is None:
        return plain
    shapes, found = plain | mixed, Shapes()
    spellings = {name: {f".{name}", f".{model.module_name(name)}"} for name in shapes}
    stacks = {name for name, shape in mixed.items() if len(shape) == 3}
    for name in stacks:
        spellings[name] |= {spelling.rpartition(".")[0] for spelling in spellings[name]}
    for target in targets:
        among = shapes.keys() if "experts" in target.split(".") else shapes.keys() - stacks
        if not (own := [name for name in among if any(x.endswith(f".{target}") for x in spellings[name])]):
            known = dict.fromkeys(".".join(name.split(".")[-2 if name in stacks else -1 :]) for name in shapes)
            raise InputError(f"targets must be among {', '.join(known)}, but one is {target!r:.80}")
        found |= {name: shapes[name] for name in own}
    return found


def _as_it_runs(slot: Any) -> int:
    return ("whole", "outputs", "inputs").index(slot.split.kind)


def _of_slots(slots: Iterable[Any]) -> Shapes:
    return {name: shape for slot in slots for name, shape in of_slot(slot).items()}
