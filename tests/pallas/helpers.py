"""Looks at what a kernel would do on its chip, without compiling it."""

import dataclasses

import jax
from jax.extend import core
from jax.sharding import AbstractDevice, AbstractMesh

from samesay.kernels.gpu import Gpu
from samesay.kernels.tpu import Tpu

_CHIPS = {
    Gpu: ({"device_kind": "NVIDIA H100", "num_cores": None, "platform": "gpu"}, "cuda", "triton"),
    Tpu: ({"device_kind": "TPU v6 lite", "num_cores": 1, "platform": "tpu"}, "tpu", "tpu_custom_call"),
}


def assert_lowers(kernels, function, *arguments):
    """`function(kernels, *arguments)` goes through Triton's or Mosaic's lowering."""
    (chip, platform, call), real = _CHIPS[type(kernels)], dataclasses.replace(kernels, interpret=False)
    device = AbstractDevice(**{field.name: chip[field.name] for field in dataclasses.fields(AbstractDevice)})
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), (), abstract_device=device)):
        traced = jax.jit(function, static_argnums=0).trace(real, *arguments)
        assert call in traced.lower(lowering_platforms=(platform,)).as_text()


def equations(kernels, function, *arguments):
    """Those of `function(kernels, *arguments)` on a chip, with those inside its kernels and loops."""

    def inside(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from inside(inner)

    real = dataclasses.replace(kernels, interpret=False)
    return list(inside(jax.make_jaxpr(function, static_argnums=0)(real, *arguments).jaxpr))


def sums(kernels, function, *arguments):
    """The shapes and types of the operands of each product and each sum along an axis, in order."""
    found = equations(kernels, function, *arguments)
    return [
        tuple((x.aval.shape, x.aval.dtype.name) for x in equation.invars)
        for equation in found
        if equation.primitive.name in ("dot_general", "reduce_sum") and equation.outvars[0].aval.dtype.kind == "f"
    ]
