"""The native kernels against docs/arithmetic.md, written out in NumPy."""

import collections
import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Literal, jaxprs_in_params

import samesay
from samesay import Sampling
from samesay.cache import Span, make_batch
from samesay.kernels import int8
from samesay.kernels.cpu import library
from samesay.kernels.cpu.bindings import Native
from samesay.kernels.interface import Scores
from samesay.kernels.nibbles import NF4_LEVELS
from samesay.kernels.quantised import FORMATS
from samesay.kernels.recurrence import DeltaShape
from samesay.model.checkpoints.exports.widening import unpack
from samesay.quant import Matrix
from samesay.serving.device.launcher import Program
from tests import families, tiny
from tests.kernels import recurrent
from tests.kernels.helpers import assert_same_bits, imported, laid_out, normal, packed


def fused(a, b, c):
    """`a * b + c` with one rounding, by way of a sum that is rounded to odd."""
    product, c = np.float64(a) * np.float64(b), np.float64(c)
    total = product + c
    lost = (product - (total - (total - product))) + (c - (total - product))
    to_odd = (lost != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(to_odd, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(np.float32)


def chain(x, weights):
    sums = np.zeros((len(x), len(weights)), np.float32)
    for inputs, column in zip(x.T, weights.T, strict=True):
        sums = fused(inputs[:, None], column[None], sums)
    return sums


@pytest.mark.parametrize(("rows", "depth"), [(1, 1), (2, 203), (5, 66), (40, 130)])
def test_a_bfloat16_product_is_summed_as_amx_tiles_sum_it(native, rows, depth):
    x, weights = normal(rows, depth) * np.exp(3 * normal(rows, depth, seed=2)), normal(70, depth, seed=1)
    rounded, stored = (values.astype(jnp.bfloat16).astype(np.float32) for values in (x, weights))
    expected = np.zeros((rows, 70), np.float32)
    for at in range(0, depth, 32):
        even, odd = (chain(rounded[:, start : at + 32 : 2], stored[:, start : at + 32 : 2]) for start in (at, at + 1))
        expected += even + odd
    assert_same_bits(packed(weights.astype(jnp.bfloat16), None).multiply(native, x, np.int32(rows)), expected)


@pytest.mark.parametrize("isa", library.instruction_sets())
@pytest.mark.parametrize(
    ("inputs", "column", "expected"),
    [
        ([2.0**-63, 2.0**-64], [2.0**-63, 2.0**-63], 2.0**-126 + 2.0**-127),
        ([2.0**-55, 2.0**-64], [2.0**-55, 2.0**-63], 2.0**-110 + 2.0**-127),
        ([-(2.0**64), 2.0**64], [2.0**63, 2.0**64], 2.0**127),
    ],
)
def test_a_bfloat16_product_that_is_outside_the_range_of_floats_still_counts(isa, inputs, column, expected):
    x, weights = normal(9, 130), normal(70, 130, seed=1)
    x[:, [101, 103]], weights[:, [101, 103]] = 0, 0
    x[4], weights[37, [101, 103]] = 0, column
    matrix = packed(weights.astype(jnp.bfloat16), None)
    others = matrix.multiply(Native(isa), x, np.int32(9))
    x[4, [101, 103]] = inputs
    found = matrix.multiply(Native(isa), x, np.int32(9))
    assert_same_bits(found, others.at[4, 37].set(expected))


def test_a_float32_product_is_one_chain_that_rounds_each_step_once(native):
    # Each of these sums is just off halfway between two floats, by less than a double holds.
    x = np.float32([[1 + 2**-23, 2**-24 * (1 + 2**-20)], [1, 2**-24 * (1 + 2**-20)], [-1 - 2**-23, 2**-24 - 2**-44]])
    weights = np.float32([[1, 1 - 2**-20], [1, 1 + 2**-20], [-1, 1 - 2**-20]])
    twice = (x[:, :1] * weights[None, :, 0] + np.float64(x[:, 1:]) * weights[None, :, 1]).astype(np.float32)
    assert (twice != chain(x, weights)).any()
    for inputs, matrix in ((x, weights), (normal(9, 150), normal(70, 150, seed=1))):
        assert_same_bits(packed(matrix, None).multiply(native, inputs, np.int32(len(inputs))), chain(inputs, matrix))


def in_steps(x, limit):
    step = np.abs(x).max(axis=1, keepdims=True) / np.float32(limit)
    return np.rint(x * (1 / step)).astype(np.int64), step


def quantised_product(form, x, values, scales, offsets=None):
    stored, scales = FORMATS[form], scales.astype(np.float32)
    codes = (values if stored.bits == 8 else unpack(values)).astype(np.int64)
    x, sums = np.pad(x, [(0, 0), (0, codes.shape[1] - x.shape[1])]), np.zeros((len(x), len(codes)), np.float32)
    groups = [slice(at, at + stored.group) for at in range(0, codes.shape[1], stored.group)]
    if form == "mxfp4":
        doubled = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])[codes]
        for group, scale in zip(groups, np.exp2(scales.T - 127), strict=True):
            whole, step = in_steps(x[:, group], 127)
            sums = fused(whole @ doubled[:, group].T, scale[None] * (step / 2), sums)
        return sums
    if offsets is None:
        (whole, step), unit = in_steps(x, 32767), 1023 if stored.nf4 else 1
        levels = np.rint(NF4_LEVELS * unit).astype(np.int64)[codes] if stored.nf4 else codes
        for group, scale in zip(groups, scales.T, strict=True):
            sums = fused(np.float32(whole[:, group] @ levels[:, group].T), scale[None], sums)
        return sums * (step / np.float32(unit))
    for group, scale, offset in zip(groups, scales.T, offsets.T.astype(np.float32), strict=True):
        whole, step = in_steps(x[:, group], 127)
        product, shift = whole @ codes[:, group].T, whole.sum(axis=1, keepdims=True) * offset[None]
        if form == "int4":
            sums = fused(product - shift, scale[None] * step, sums)
        else:
            sums = fused(fused(product, scale[None], shift), step, sums)
    return sums


@pytest.mark.parametrize("form", FORMATS)
def test_a_quantised_product_is_a_chain_of_exact_sums_whatever_the_batch(native, form):
    matrix = imported(form, 70, 345)
    weights, x = laid_out(matrix, native.layout), normal(40, 345) * np.exp(normal(40, 345, seed=2))
    expected = quantised_product(form, x, *matrix.arrays)
    for live in (1, 2, 3, 4, 5, 6, 40):  # each height of tile, and the path for many rows
        assert_same_bits(np.asarray(weights.multiply(native, x, np.int32(live)))[:live], expected[:live])


@pytest.mark.parametrize("isa", library.instruction_sets())
def test_an_int8_group_that_is_just_off_halfway_between_two_floats_is_rounded_once(isa):
    native = Native(isa)
    x, codes = np.zeros((1, 128), np.float32), np.zeros((2, 128), np.int8)
    x[0, 0], x[0, 64:69], codes[:, 0] = 1, [1361, 114, 32767, 8475, 31], 1
    codes[0, 64:66], codes[1, 66:69] = [127, 1], [127, 127, 1]
    scales = np.array([[2.0**-70, 97], [2.0**54, 205]], jnp.bfloat16)  # the second groups give 2**24 + 1 and 2**30 + 1
    found = laid_out(Matrix.from_rows("int8", [codes, scales], 128), native.layout).multiply(native, x, np.int32(1))
    assert_same_bits(found, np.float32([[2**24 + 2, 2**54 + 2**31]]))


def test_a_product_in_mxfp4_is_such_a_chain_at_the_depth_of_gpt_oss(native):
    matrix, x = imported("mxfp4", 70, 2880), normal(7, 2880)
    found = laid_out(matrix, native.layout).multiply(native, x, np.int32(7))
    assert_same_bits(found, quantised_product("mxfp4", x, *matrix.arrays))


def attended(exp, queries, keys, values, sinks):
    """One token's heads, over the keys that it sees."""
    peak, mass = np.full((len(queries), 1), -np.inf, np.float32), np.zeros((len(queries), 16), np.float32)
    if sinks is not None:
        peak[:, 0], mass[:, 0] = sinks, 1
    sums = np.zeros((len(queries), values.shape[1]), np.float32)
    for at in range(0, len(keys), 64):
        scores = chain(queries, keys[at : at + 64])
        before, peak = peak, np.maximum(peak, scores.max(axis=1, keepdims=True))
        padded = np.pad(scores, [(0, 0), (0, 64 - scores.shape[1])], constant_values=-np.inf)
        shrink, weights = np.split(np.asarray(exp(np.concatenate([before, padded], axis=1) - peak)), [1], axis=1)
        mass, sums = sum(np.split(weights, 4, axis=1), mass * shrink), sums * shrink
        for weight, value in zip(weights.T, values[at : at + 64], strict=False):
            sums = fused(weight[:, None], value[None], sums)
    return sums / row_sum(mass)


@pytest.mark.parametrize(("latent", "sinks"), [(None, 3 * normal(21, seed=1)), (70, None)], ids=["sinks", "latent"])
def test_attention_is_chains_in_spans_that_start_from_any_sink(native, latent, sinks):
    scores = Scores(0.3, latent=latent)
    qkv, pages = normal(150, 21 + scores.sides, 78), native.to_pages(np.zeros((10, 15, scores.sides, 1, 78), "f"))
    actual, _ = native.attention(qkv, pages, make_batch([Span([0] * 150, 0, range(10))]).ragged, scores, sinks)
    for token in (0, 63, 64, 149):
        queries, seen = qkv[token, :21] * np.float32(0.3), qkv[: token + 1]
        expected = attended(lambda x: native.maths.apply("exp", x), queries, seen[:, 21], seen[:, -1, :latent], sinks)
        assert_same_bits(np.asarray(actual)[token], expected)


def test_products_and_quotients_are_ieees_and_angles_are_rounded_from_doubles(native):
    x, y = normal(7, 1000), np.abs(normal(7, seed=1))
    assert_same_bits([native.maths.multiply(x, y), native.maths.divide(x, y)], [x * y[:, None], x / y[:, None]])
    angles = x * np.float32(10.0 ** np.arange(-3, 11, 2).clip(max=8))[:, None]
    for name in ("cos", "sin"):
        assert_same_bits(native.maths.apply(name, angles), getattr(np, name)(np.float64(angles)).astype(np.float32))
    np.testing.assert_allclose(native.maths.apply("exp", -20 * np.abs(x)), np.exp(-20 * np.abs(x)), rtol=3e-7)


def exp(x):
    """Above zero, it is the inverse of what it is below."""
    below = -np.abs(x)
    twos = fused(below, np.float32(1.44269504), np.float32(1.5 * 2**23)) - np.float32(1.5 * 2**23)
    rest = fused(twos, -float.fromhex("0x1.7f7d1cp-20"), fused(twos, -float.fromhex("0x1.62e4p-1"), below))
    series = np.float32(1 / 5040)
    for power in range(6, -1, -1):
        series = fused(series, rest, np.float32(1 / math.factorial(power)))
    value = np.where(below < -87, 0, np.ldexp(series, twos.astype(np.int32)))
    return np.divide(1, value, out=value, where=x > 0)


def sigmoid(x):
    small = exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def row_sum(x):
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % 16)])
    sums = functools.reduce(np.add, np.split(padded, padded.shape[1] // 16, axis=1))
    while sums.shape[1] > 1:
        sums = np.add(*np.split(sums, 2, axis=1))
    return sums


def delta_rule(rule, x):
    """Each token's outputs, and the matrices after it."""
    (taps, channels), heads, keys = rule.taps.shape, len(rule.decay_log), rule.key_heads * rule.key_dim
    matrices, inputs = np.asarray(rule.start()[0]), np.pad(x[:, :channels], [(taps - 1, 0), (0, 0)])

    def chained(rows, factors):
        return functools.reduce(lambda total, pair: fused(*pair, total), zip(rows, factors, strict=True), 0)

    def read(at):
        return chained(matrices.swapaxes(0, 1), at.T[..., None])

    def unit(y, divisor):
        y = y.reshape(rule.key_heads, -1).repeat(heads // rule.key_heads, axis=0)
        return y * (1 / np.sqrt(row_sum(y * y) + np.float32(1e-6)) / divisor)

    for token, (write, decay) in enumerate(x[:, channels:].reshape(-1, 2, heads)):
        mixed, biased = chained(inputs[token : token + taps], rule.taps), decay + rule.decay_bias
        q, k, v = np.split(mixed * sigmoid(mixed), [keys, 2 * keys])
        q, k = unit(q, np.sqrt(np.float32(rule.key_dim))), unit(k, 1)
        softplus = np.maximum(biased, 0) + np.log(1 + np.float64(exp(-np.abs(biased)))).astype(np.float32)
        kept = exp(-(exp(rule.decay_log) * softplus))[:, None]
        change = (v.reshape(heads, -1) - read(k) * kept) * sigmoid(write)[:, None]
        matrices = fused(k[..., None], change[:, None], matrices * kept[..., None])
        yield read(q).reshape(-1), matrices


@pytest.mark.parametrize("shape", [recurrent.ODD, DeltaShape(1, 3, 40, 5, 7)], ids=str)
def test_the_delta_rule_takes_one_token_at_a_time_with_chains_down_its_matrices(native, shape):
    world = recurrent.World(shape)
    world.rule.decay_log[0], world.x[0, 3, -2 * shape.heads :] = 0.7, 30 * normal(2 * shape.heads)
    outputs, matrices = map(np.stack, zip(*delta_rule(world.rule, world.x[0, :15]), strict=True))
    assert_same_bits(world.step(native, [(0, 0, 7)]) + world.step(native, [(0, 7, 15)]), [outputs[:7], outputs[7:]])
    assert_same_bits(world.pages.snapshots[0][world.table[0, :3]], matrices[4::5])


@pytest.mark.fused
def test_rounding_to_a_grid_is_exact_however_the_compiler_divides():
    steps = np.abs(normal(300, 1)).astype(jnp.bfloat16).astype(np.float32)
    halves = steps * (np.arange(-127, 127, 9, dtype=np.float32) + 0.5)[None]
    x = np.concatenate([halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf)], axis=1)
    expected = [
        [round(Fraction(float(y)) / Fraction(float(z))) for y in row] for row, [z] in zip(x, steps, strict=True)
    ]
    assert jax.jit(int8.nearest)(x, steps).tolist() == expected
    assert (np.round(x * (1 / steps)) != expected).any()


# What XLA may do with floats on the way to a logit. IEEE 754 fixes each, so long as no product meets a sum.
_SUMS, _MOVES = {"add", "sub", "scatter-add", "psum"}, {"neg", "max", "reduce_max", "round", "convert_element_type"}
_MOVES |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "dynamic_slice", "dynamic_update_slice"}
_MOVES |= {"gather", "scatter", "concatenate", "stack", "split", "unstack", "pad", "select_n", "sort", "all_gather"}
_MOVES |= {"bitcast_convert_type", "optimization_barrier", "copy", "copy_p", "tile", "stop_gradient"}


def audit(jaxpr, products, found):
    """Counts each operation on floats, and each sum that an inexact product reaches. Returns which results hold one."""
    holds = dict(zip(jaxpr.invars, products, strict=True))

    def held(variables):
        return [not isinstance(x, Literal) and holds.get(x, False) for x in variables]

    for step in jaxpr.eqns:
        name, inner, given = step.primitive.name, list(jaxprs_in_params(step.params)), held(step.invars)
        results = [False] * len(step.outvars)
        if inner and not name.startswith("scatter"):
            for own in inner:
                fits = len(own.invars) == len(given) and len(own.outvars) == len(results)
                out = audit(own, given if fits else [any(given)] * len(own.invars), found)
                results = out if fits else [any(out) or any(results)] * len(results)
        elif name != "ffi_call" and any(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in step.outvars):
            found[name] += 1
            found["a product in a sum"] += name in _SUMS and any(given)
            results = [name == "mul" or any(given)] * len(results)
        holds |= zip(step.outvars, results, strict=True)
    return held(jaxpr.outvars)


def test_the_audit_sees_a_product_that_reaches_a_sum():
    audit(
        jax.make_jaxpr(lambda x: jnp.where(x > 0, x * x, 0) + jnp.exp(x))(1.0).jaxpr,
        [False],
        found := collections.Counter(),
    )
    assert (found["a product in a sum"], found["exp"]) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kv_quant"),
    [
        *((x, None) for x in families.UNLIKE_LLAMA),
        *(pytest.param(x, None, marks=pytest.mark.long) for x in ("gemma4_text", "gpt_oss", "deepseek_v3")),
        pytest.param("llama", "int3", marks=pytest.mark.long),
    ],
)
def test_xla_is_left_no_arithmetic_that_it_could_change(tmp_path, monkeypatch, family, kv_quant):
    found, make = collections.Counter(), Program.__init__

    def audited(program, *arguments):
        make(program, *arguments)

        def run(*given, real=program.run):
            jaxpr = real.trace(*given).jaxpr.jaxpr
            audit(jaxpr, [False] * len(jaxpr.invars), found)
            return real(*given)

        program.run = run

    monkeypatch.setattr(Program, "__init__", audited)
    monkeypatch.setattr("samesay.serving.device.launcher._shared", lambda *key: Program(*key[:3]))
    settings = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "mirostat_tau": 3, "kv_budget": 16, "adapter": "a"}
    options = {"dtype": "bfloat16", "kv_quant": kv_quant, "num_pages": 8, "max_step_tokens": 16}
    with samesay.load(families.write(tmp_path, family), **options) as engine:
        targets = ["o_proj", "down_proj", "experts", "gate"] if family == "qwen3_moe" else None
        model = engine._core.weights.pretrained.model
        engine.load_adapter("a", families.random_adapter(model, rank=2, targets=targets))
        engine.generate([tiny.tokens(32)], Sampling(seed=0, max_tokens=1, **settings))
        assert engine.stats().evictions > 0
    assert {name for name, count in found.items() if count} - _MOVES - _SUMS == {"mul"}
