"""Derivatives of any order and in either mode, for a value that comes from code with none of its own.

`jax.custom_vjp` has no forward mode. `jax.custom_jvp` has, but its backward pass keeps what the forward pass computed,
and `jax.checkpoint` prevents that only with a barrier, which XLA drops on a CPU. So the tangent is a primitive here:
it is linear, holds nothing but the arguments, and says itself how it is transposed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array


def as_if(function: Callable[..., Any], value: Any, arguments: Sequence[Any], *, late: bool = False) -> Any:
    """`value`, with the derivatives of `function(*arguments)`, which must take every array as an argument.

    The backward pass keeps only the arguments. With `late`, XLA cannot even start on `function` before its turn.
    """
    (values, results), (leaves, structure) = jax.tree.flatten(value), jax.tree.flatten(tuple(arguments))

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    return jax.tree.unflatten(results, _as_if(flat, late, values, leaves))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _as_if(function: Callable[..., list[Array]], late: bool, values: list[Array], leaves: list[Array]) -> list[Array]:
    return values


def _differentiate(function: Callable[..., list[Array]], late: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    values, moving = _as_if(function, late, *primals), tuple(not isinstance(x, SymbolicZero) for x in tangents[1])
    linear = _Linearised(function, moving, tuple(jax.typeof(x).to_tangent_aval() for x in values), late)
    return values, _tangent.bind(*primals[1], *itertools.compress(tangents[1], moving), linear=linear)


_as_if.defjvp(_differentiate, symbolic_zeros=True)


@dataclasses.dataclass(frozen=True)
class _Linearised:
    """A function's tangents. Its operands are the function's arguments, and then the tangents of those that move."""

    function: Callable[..., list[Array]]
    moving: tuple[bool, ...]
    results: tuple[Any, ...]  # their types
    late: bool

    def forward(self, *operands: Array) -> list[Array]:
        arguments, tangents = operands[: len(self.moving)], operands[len(self.moving) :]
        return _jvp(self.function, arguments, self.moving, tangents)[1]

    def backward(self, arguments: Sequence[Array], cotangents: list[Array]) -> tuple[Array, ...]:
        def pull(arguments: Sequence[Array], cotangents: list[Array]) -> tuple[Array, ...]:
            own, points = _of_moving(self.function, arguments, self.moving)
            return jax.vjp(own, *points)[1](cotangents)

        def zeros(arguments: Sequence[Array], _: list[Array]) -> tuple[Array, ...]:
            return tuple(map(jnp.zeros_like, itertools.compress(arguments, self.moving)))

        if self.late:  # a branch starts only when all its operands are there
            return lax.cond(lax.optimization_barrier(jnp.ones((), bool)), pull, zeros, arguments, cotangents)
        return pull(*lax.optimization_barrier((arguments, cotangents)))


def _of_moving(function: Callable[..., Any], arguments: Sequence[Array], moving: Sequence[bool]) -> tuple[Any, Any]:
    """The function of only the arguments that move, and those."""

    def own(*points: Array) -> Any:
        given = iter(points)
        return function(*(next(given) if moves else x for x, moves in zip(arguments, moving, strict=True)))

    return own, tuple(itertools.compress(arguments, moving))


def _jvp(function: Callable[..., Any], arguments: Sequence[Array], moving: Sequence[bool], tangents: Any) -> Any:
    return jax.jvp(*_of_moving(function, arguments, moving), tuple(tangents))


def _evaluate(*operands: Array, linear: _Linearised) -> list[Array]:
    return linear.forward(*operands)


def _transpose(cotangents: Any, *operands: Any, linear: _Linearised) -> list[Array | None]:
    arguments, tangents = operands[: len(linear.moving)], operands[len(linear.moving) :]
    pulled = linear.backward(arguments, [*map(ad.instantiate_zeros, cotangents)])
    wanted = (x if ad.is_undefined_primal(tangent) else None for x, tangent in zip(pulled, tangents, strict=True))
    return [*[None] * len(arguments), *wanted]


def _differentiate_again(operands: Any, tangents: Any, *, linear: _Linearised) -> tuple[Any, Any]:
    moving = [not isinstance(x, ad.Zero) for x in tangents]
    return _jvp(linear.forward, operands, moving, itertools.compress(tangents, moving))


def _batch(_: Any, operands: Any, axes: Any, *, linear: _Linearised) -> tuple[Any, Any]:
    if all(axis is None for axis in axes):
        return _tangent.bind(*operands, linear=linear), [None] * len(linear.results)
    results = jax.vmap(jax.checkpoint(linear.forward), tuple(axes))(*operands)
    return results, [0] * len(results)


_tangent = Primitive("samesay_tangent")
_tangent.multiple_results = True
_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(lambda *_, linear: linear.results)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _differentiate_again
batching.fancy_primitive_batchers[_tangent] = _batch
