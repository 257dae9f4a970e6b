"""An adapter's pairs for a layer's experts, which are stacked as transformers 5 stacks the experts themselves."""

import collections
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samesay.errors import InputError
from samesay.model.layers.slots import DOWN, GATE_UP

MOST_RANK = 256  # of one projection
# The projections of one expert that each stack holds, side by side, under each of their two names.
HELD = {GATE_UP: (("gate_proj", "w1"), ("up_proj", "w3")), DOWN: (("down_proj", "w2"),)}
_PLACES = {name: (stack, place) for stack, held in HELD.items() for place, names in enumerate(held) for name in names}
OF_ONE = re.compile(rf"(?P<experts>.+\.experts)\.(?P<number>0|[1-9][0-9]{{0,8}})\.(?P<part>{'|'.join(_PLACES)})")


class Pair(NamedTuple):
    """Adds `scale * b @ a` to a projection. For a stack, both have an axis in front for the experts."""

    a: Array
    b: Array
    scale: Any


def stack_of(name: str) -> str | None:
    """The stack that holds a projection, if that is of one expert."""
    return f"{found['experts']}.{_PLACES[found['part']][0]}" if (found := OF_ONE.fullmatch(name)) else None


def projections_in(name: str) -> int:
    return 2 if name.endswith(f".experts.{GATE_UP}") else 1


def stacked(pairs: Mapping[str, Pair], count: int) -> dict[str, Pair]:
    """The same changes, with those to single experts joined into stacks of `count`. The rest of a stack is zeros."""
    kept: dict[str, Pair] = {}
    stacks: dict[str, dict[tuple[int, int], Pair]] = collections.defaultdict(dict)
    for name, pair in pairs.items():
        if not (found := OF_ONE.fullmatch(name)):
            kept[name] = pair
            continue
        (stack, place), number = _PLACES[found["part"]], int(found["number"])
        if number >= count:
            raise InputError(f"the adapter changes {name}, but this model has {count} experts")
        own = stacks[joined := f"{found['experts']}.{stack}"]
        if joined in pairs or own.setdefault((number, place), pair) is not pair:
            raise InputError(f"the adapter changes {name} twice, under two names")
        _check(name, pair, next(iter(own.values())))
    return kept | {name: _stack(own, count, projections_in(name)) for name, own in stacks.items()}


def _check(name: str, pair: Pair, first: Pair) -> None:
    rank, inputs, outputs = len(pair.a), first.a.shape[-1], len(first.b)
    if (pair.a.shape, pair.b.shape) != ((rank, inputs), (outputs, rank)) or not 0 < rank <= MOST_RANK:
        raise InputError(
            f"the adapter's matrices for {name} are {pair.a.shape} and {pair.b.shape}, but its layer's experts need "
            f"(rank, {inputs}) and ({outputs}, rank), with a rank of at most {MOST_RANK}"
        )


def _stack(pairs: Mapping[tuple[int, int], Pair], count: int, places: int) -> Pair:
    """The ranks of an expert's projections lie end to end, so its B has a block for each along the diagonal."""
    xp: Any = np if all(isinstance(x, np.ndarray) for pair in pairs.values() for x in pair[:2]) else jnp
    first = next(iter(pairs.values()))
    is_shared = all(pair.scale == first.scale for pair in pairs.values())
    absent = Pair(first.a[:0], first.b[:, :0], first.scale)
    experts = [[pairs.get((number, place), absent) for place in range(places)] for number in range(count)]
    rank, downs, ups = max(sum(len(pair.a) for pair in own) for own in experts), list[Any](), []
    for own in experts:
        at = 0
        for a, b, scale in own:
            b = b.astype(np.float32) if is_shared else b.astype(np.float32) * np.float32(scale)
            downs.append(a.astype(np.float32))
            ups.append(xp.pad(b, [(0, 0), (at, rank - at - len(a))]))
            at += len(a)
        downs.append(np.zeros((rank - at, first.a.shape[1]), np.float32))
    a = xp.concatenate(downs).reshape(count, rank, first.a.shape[1])
    b = xp.concatenate(ups).reshape(count, places * len(first.b), rank)
    return Pair(a, b, first.scale if is_shared else 1.0)
