"""Random quantised matrices, packed code by code as each library does, beside the weights that they stand for.

A packer takes a generator and a shape, and gives the tensors by what follows the module's name, and the weights.
"""

import json
import zlib

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

from samesay.kernels.nibbles import NF4_LEVELS
from samesay.model.checkpoints import weights
from samesay.model.checkpoints.layouts import grids
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from tests import families

FP4_LEVELS = np.float32([0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3]) / np.float32(12)


def words(codes, bits=4, order=None):
    """Neighbours along the last axis to a word, the first in the lowest bits."""
    each = 32 // bits
    codes = np.pad(codes.astype(np.int64), [(0, 0), (0, -codes.shape[1] % each)])
    return sum(codes[:, j::each] << bits * place for place, j in enumerate(order or range(each))).astype(np.int32)


def _scales(rng, shape, dtype, size=0.01):
    return (rng.randint(500, 2000, shape).astype(np.float32) * np.float32(size / 1000)).astype(dtype)


def _cells(shape, cell):
    """An index that gives each weight its cell's value, and the shape of what it indexes."""
    rows, columns = (np.arange(size) // (step or size) for size, step in zip(shape, cell, strict=True))
    return (rows[:, None], columns[None]), (rows[-1] + 1, columns[-1] + 1)


def awq(group=32, dtype="float16"):
    def pack(rng, shape):
        at, cells = _cells(shape, (1, group))
        codes, zeros, scales = rng.randint(0, 16, shape), rng.randint(0, 16, cells), _scales(rng, cells, dtype)
        packed = [words(x.T, order=[0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros)]
        tensors = {"qweight": packed[0], "qzeros": packed[1], "scales": scales.T}
        return tensors, (codes - zeros[at]).astype("f") * scales[at].astype("f")

    return pack, {"quant_method": "awq", "bits": 4, "group_size": group or -1, "zero_point": True, "version": "gemm"}


def gptq(group=32, inputs_of=None):
    """`inputs_of` names a module's input. Modules with the same one get the same activation order."""

    def pack(rng, shape, module):
        (rows, groups), cells = _cells(shape, (1, group))
        groups = np.random.RandomState(zlib.crc32(inputs_of(module).encode())).permutation(groups[0])
        codes, zeros, scales = rng.randint(0, 16, shape), rng.randint(0, 16, cells), _scales(rng, cells, "float16")
        tensors = {"qweight": words(codes).T, "qzeros": words(zeros.T), "scales": scales.T}
        meant = (codes - zeros[rows, groups]).astype("f") * scales[rows, groups].astype("f")
        return tensors | {"g_idx": groups.astype(np.int32)}, meant

    pack.takes_module = True
    return pack, {"quant_method": "gptq", "bits": 4, "group_size": group, "checkpoint_format": "gptq_v2"}


def _floats(rng, shape, dtype="float8_e4m3fn"):
    """Every finite 8-bit float."""
    every = np.arange(256, dtype=np.uint8).view(dtype)
    return rng.choice(every[np.isfinite(every.astype("f"))], shape)


def fp8(cell, name="weight_scale_inv", dtype="float32", stored=None, codes="float8_e4m3fn", **settings):
    def pack(rng, shape):
        at, cells = _cells(shape, cell)
        values, scales = _floats(rng, shape, codes), _scales(rng, cells, "float32", 1e-3).astype(dtype)
        tensors = {"weight": values, name: scales.reshape(cells if stored is None else stored)}
        return tensors | {"input_scale": np.ones((), "f")}, values.astype("f") * scales[at].astype("f")

    return pack, {"quant_method": "fp8", "weight_block_size": list(cell) if all(cell) else None} | settings


def compressed(bits=4, cell=(1, 32), dtype="bfloat16", symmetric=True, packed=True, floats=False, shuffled=False):
    half = 1 << bits - 1

    def pack(rng, shape):
        (rows, columns), cells = _cells(shape, cell)
        columns = np.random.RandomState(shape[1]).permutation(columns[0]) if shuffled else columns
        codes = _floats(rng, shape) if floats else rng.randint(-half, half, shape)
        zeros = np.zeros(cells, int) if symmetric else rng.randint(-half, half, cells)
        scales, squeezed = _scales(rng, cells, dtype, 0.08 / half), cells if any(cell) else (1,)
        tensors = {"weight_scale": scales.reshape(squeezed)}
        if packed:
            tensors |= {"weight_packed": words(codes + half, bits), "weight_shape": np.array(shape)}
        else:
            tensors["weight"] = codes if floats else codes.astype(np.int8)
        if not symmetric:
            own = words(zeros.T + half, bits).T if packed and cell[0] == 1 else zeros.astype(np.int8).reshape(squeezed)
            tensors["weight_zero_point"] = own
        if shuffled:
            tensors["weight_g_idx"] = columns.astype(np.int32)
        return tensors, (codes.astype("f") - zeros[rows, columns].astype("f")) * scales[rows, columns].astype("f")

    scheme = {"num_bits": bits, "type": "float" if floats else "int", "symmetric": symmetric}
    if cell[0] == 1:
        scheme |= {"strategy": "group" if cell[1] else "channel", "group_size": cell[1]}
    else:
        scheme |= {"strategy": "block", "block_structure": list(cell)} if cell[0] else {"strategy": "tensor"}
    return pack, {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if packed else "naive-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
        "ignore": ["lm_head"],
    }


def bnb(kind="nf4", block=64, double=False, dtype="bfloat16", storage="uint8"):
    levels = NF4_LEVELS if kind == "nf4" else FP4_LEVELS

    def pack(rng, shape):
        codes, blocks = rng.randint(0, 16, shape[0] * shape[1]), np.arange(shape[0] * shape[1]) // block
        state, tensors = {"quant_type": kind, "blocksize": block, "dtype": dtype, "shape": shape}, {"quant_map": levels}
        scales = tensors["absmax"] = _scales(rng, blocks[-1] + 1, dtype, 0.2).astype("f")
        if double:
            table, steps = np.linspace(-1, 1, 256, dtype="f"), _scales(rng, -(-len(scales) // 256), "f", 0.05)
            tensors |= {"absmax": rng.randint(0, 256, len(scales), np.uint8)}
            tensors |= {"nested_quant_map": table, "nested_absmax": steps}
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.21875}
            scales = table[tensors["absmax"]] * steps.repeat(256)[: len(scales)] + np.float32(0.21875)
        tensors[f"quant_state.bitsandbytes__{kind}"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
        pairs = (codes[0::2] << 4 | codes[1::2]).astype(np.uint8).view(storage)[:, None]
        tensors = {"weight": pairs} | {f"weight.{name}": x for name, x in tensors.items()}
        return tensors, (levels[codes] * scales[blocks]).reshape(shape)

    settings = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": double}
    return pack, {"quant_method": "bitsandbytes", "load_in_4bit": True} | settings


def bnb8():
    def pack(rng, shape):
        values, scales = rng.randint(-127, 128, shape, np.int8), _scales(rng, shape[0], "f", 0.2)
        tensors = {"weight": values, "SCB": scales, "weight_format": np.zeros((), np.uint8)}
        return tensors, values.astype("f") * scales[:, None] * np.float32(1 / 127)

    return pack, {"load_in_8bit": True}


def is_projection(module):
    return any(f".{kind}." in module for kind in ("self_attn", "attn", "mlp", "experts")) and module[-5:] != ".gate"


def write(folder, layout, family="llama", choose=is_projection, edit=None, as_stored=False, **changes):
    """Writes a checkpoint, and returns its matrices' weights.

    `choose` says of a module whether it is quantised, or gives a packer for it. GPT-2's matrices are quantised with a
    row for each output, unless `as_stored`.
    """
    (usual, settings), meant = layout, {}
    families.write(folder, family, **{"quantization_config": settings} | changes)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name, x in tensors.items() if x.ndim == 2]:
        module, transposed = name.removesuffix(".weight"), ".h." in name
        meant[name] = tensors[name].T if transposed else tensors[name]
        if pack := usual if (chosen := choose(module)) is True else chosen:
            shape = tensors.pop(name).shape if as_stored else meant[name].shape
            tensors.pop(name, None)
            rng = np.random.RandomState(zlib.crc32(name.encode()))
            own, values = pack(rng, shape, module) if hasattr(pack, "takes_module") else pack(rng, shape)
            tensors |= {f"{module}.{part}": x.copy(order="C") for part, x in own.items()}
            meant[name] = values.T if transposed and as_stored else values
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return meant


def read(folder, monkeypatch, dtype="float32"):
    """What loading would place, with no compiling: each tensor's values and form, the forms foretold, the recipe."""
    monkeypatch.setattr(weights, "place", lambda model, slot, value, rounding=None: value)
    opened = (source := Source(Files(folder, None))).weights(dtype, None)
    values, forms, foretold = {}, {}, {}
    for slot in jax.tree.leaves(opened.empty):
        matrix = opened.convert(slot, None)
        if slot.split:
            ends = np.cumsum([shape[0] for shape in slot.tensors.values()])
            values |= zip(slot.tensors, np.split(grids.as_floats(matrix, dtype), ends[:-1]), strict=True)
            forms |= dict.fromkeys(slot.tensors, matrix.form)
            foretold |= dict.fromkeys(slot.tensors, source.layout.expected_form(slot))
    opened.former_names()  # which fails unless every tensor that was required has been read
    return values, forms, foretold, opened.finish(None)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name, x in expected.items() if not np.array_equal(actual[name], x)] == []
