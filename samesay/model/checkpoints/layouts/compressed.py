"""Checkpoints as compressed-tensors writes them, for llm-compressor: 4-bit and 8-bit integers, and 8-bit floats."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from samesay.errors import CheckpointError
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.layouts import grids, settings, words
from samesay.model.checkpoints.layouts.layout import Layout, Part
from samesay.model.files.fields import Fields
from samesay.model.files.tensors import FLOAT8_TYPES, FLOAT_TYPES, Tensors
from samesay.quant import Matrix, recipes

_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"


class Scheme(NamedTuple):
    """How one of the `config_groups` quantises weights."""

    is_float: bool
    bits: int
    symmetric: bool
    rows: int | None  # that share a scale; None for all
    group: int | None  # inputs that do

    @classmethod
    def of(cls, fields: Fields) -> "Scheme":
        fields.require("type", "int", "float")
        fields.require("dynamic", False)
        is_float, bits = fields.get("type") == "float", fields.count("num_bits", 8)
        if bits != 8 and (is_float or bits != 4):
            supported = "8-bit floats, and 4-bit and 8-bit integers"
            raise CheckpointError(f"{fields.source}: num_bits is {bits}, but only {supported} are supported")
        implied = {None: "tensor", -1: "channel"}.get(size if type(size := fields.get("group_size")) is int else None)
        rows: int | None
        match fields.text("strategy", implied or "group"):
            case "tensor":
                rows, group = None, None
            case "channel":
                rows, group = 1, None
            case "group":
                rows, group = 1, fields.count("group_size")
            case "block":
                if isinstance(text := fields.get("block_structure"), str) and re.fullmatch(r"\d{1,9}x\d{1,9}", text):
                    fields = fields.replaced(block_structure=[*map(int, text.split("x"))])
                rows, group = settings.block(fields, "block_structure")
            case other:
                supported = "tensor, channel, group and block"
                raise CheckpointError(f"{fields.source}: strategy is {other!r:.80}, but only {supported} are supported")
        return cls(is_float, bits, fields.flag("symmetric", True), rows, group)

    def cell(self, shape: tuple[int, ...]) -> grids.Cell:
        return self.rows or shape[0], self.group or shape[1]

    def form(self, dtype: str) -> str:
        """What a matrix is expected to load as. Its scales have the type of the model that was quantised."""
        if self.is_float or dtype == "float32" or (self.bits == 8 and not self.symmetric):
            return "dense"
        return grids.int4_form(self.group) if self.bits == 4 else grids.int8_form(self.group, dtype)


class Targets:
    """Modules, each given by its name, by "re:" and a pattern, or by its class. They count in that order."""

    def __init__(self, targets: Iterable[str], source: str) -> None:
        self._all, self._patterns = set(targets), {}
        for target in sorted(x for x in self._all if x.startswith("re:")):
            try:
                self._patterns[target] = re.compile(target.removeprefix("re:"))
            except (re.error, OverflowError, RecursionError) as error:
                raise CheckpointError(f"{source}: {target!r:.80} is not a pattern: {error!s:.80}") from None

    def first(self, names: Sequence[str], kind: str) -> str:
        """The target that a module of this class has, under any of its names, or ""."""
        matching = (target for target, pattern in self._patterns.items() if any(map(pattern.match, names)))
        return next((x for x in itertools.chain(names, matching, [kind]) if x in self._all), "")


@dataclasses.dataclass(frozen=True)
class CompressedTensors(Layout):
    schemes: dict[str, Scheme]  # by target
    targets: Targets
    ignored: Targets
    dtype: str
    classes: dict[str, str]  # of the embedding and the head
    others: tuple[str, ...]  # what else it quantises

    @classmethod
    def of(cls, fields: Fields, checkpoint: Checkpoint) -> Self:
        fields.section("sparsity_config").require("format", "dense")
        if fields.get("transform_config"):
            raise CheckpointError(f"{fields.source}: transform_config rotates the model, which is not supported")
        groups, rounds_activations = fields.section("config_groups"), False
        schemes: dict[str, Scheme] = {}
        for group in map(groups.section, groups.values):
            rounds_activations |= bool(group.get("input_activations") or group.get("output_activations"))
            if group.get("weights") is None:
                continue
            stored_as = group.text("format", fields.text("format", "dense"))
            if stored_as not in (*_FORMATS, "mixed-precision"):
                raise CheckpointError(
                    f"{fields.source}: format is {stored_as!r:.80}, but only {', '.join(_FORMATS)} are supported"
                )
            schemes |= dict.fromkeys(
                settings.modules(group, "targets", checkpoint), Scheme.of(group.section("weights"))
            )
        others = {"activations": rounds_activations, "KV cache": fields.get("kv_cache_scheme")}
        return cls(
            schemes,
            Targets(schemes, groups.source),
            Targets(settings.modules(fields, "ignore", checkpoint), f"ignore in {fields.source}"),
            checkpoint.stated_dtype,
            {checkpoint.family.embedding_name: "Embedding", checkpoint.family.head_name: "Linear"},
            tuple(name for name, is_rounded in others.items() if is_rounded),
        )

    @property
    def recipe(self) -> dict[str, Any]:
        described = [(recipes.format_of(x.form(self.dtype)), x.bits, x.group) for x in self.schemes.values()]
        form, bits, group = (_shared([x[place] for x in described]) for place in range(3))
        return recipes.imported("compressed-tensors", form or "dense", bits, group)

    @property
    def unapplied(self) -> Sequence[str]:
        return self.others

    def form(self, part: Part) -> str:
        if part.transposed or not (part.is_projection or part.module in self.classes):
            return "dense"
        target, ignored = (x.first([part.module], self._class(part)) for x in (self.targets, self.ignored))
        return self.schemes[target].form(self.dtype) if target and not ignored else "dense"

    def holds(self, tensors: Tensors, part: Part) -> bool:
        entry = tensors.entries.get(part.name)
        return entry.dtype not in FLOAT_TYPES if entry else f"{part.name}_packed" in tensors.entries

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        scheme, name, shape = self._scheme(tensors, part), part.name, part.stored_shape
        cells, codes = grids.cells(shape, scheme.cell(shape)), FLOAT8_TYPES if scheme.is_float else ["I8"]
        if name in tensors.entries or scheme.is_float:
            tensors.require(stored := name, shape, codes)
        else:
            tensors.require(stored := f"{name}_packed", (shape[0], -(-shape[1] * scheme.bits // 32)), ["I32"])
        grids.require(tensors, f"{name}_scale", cells)
        if (zeros := tensors.entries.get(f"{name}_zero_point")) and zeros.dtype == "I32" and not scheme.is_float:
            grids.require(tensors, f"{name}_zero_point", (-(-cells[0] * scheme.bits // 32), cells[1]), ["I32"])
        elif zeros or not scheme.symmetric:
            grids.require(tensors, f"{name}_zero_point", cells, codes)
        if f"{name}_g_idx" in tensors.entries:
            tensors.require(f"{name}_g_idx", shape[1:], ["I32"])
        if f"{name}_shape" in tensors.entries:
            tensors.require(f"{name}_shape", (2,), ["I64", "I32"])
            if (said := tuple(tensors.read(f"{name}_shape").tolist())) != shape:
                raise CheckpointError(f"{tensors.source}: {name}_shape is {said}, but the config implies {shape}")
        others = (f"{name}_{suffix}" for suffix in ("scale", "zero_point", "g_idx", "shape"))
        return [stored, *(other for other in others if other in tensors.entries)]

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        scheme, name, shape = self._scheme(tensors, part), part.name, part.stored_shape
        cell, inputs = scheme.cell(shape), shape[1]
        scales = tensors.read(f"{name}_scale").reshape(cells := grids.cells(shape, cell))
        zeros, order = _zeros(tensors, name, scheme, cells), grids.order_in(tensors, f"{name}_g_idx", cell[1])
        values = tensors.read(name if name in tensors.entries else f"{name}_packed")
        if scheme.bits == 4:
            if values.dtype == np.int8:
                values = words.of(_offset_codes(values, f"{tensors.source}: {name}"))
            rows, group = np.arange(shape[0]) // cell[0], grids.int4_group(scheme.group, inputs)
            zeros = _offset_codes(zeros, f"{tensors.source}: {name}_zero_point")[rows]
            matrix = grids.int4(words.repacked(values, inputs, order), scales[rows], zeros, inputs, group, order)
        else:
            values = _signed(values, 8)[:, :inputs] if values.dtype == np.int32 else values
            values, has_zeros = values if order is None else values.take(order, 1), zeros.any()
            if scheme.is_float or has_zeros:
                matrix = grids.widened(values, scales, zeros if has_zeros else None, cell, order, dtype=part.dtype)
            else:
                matrix = grids.int8(values, scales, cell, order)
        return grids.transposed(matrix) if part.transposed else matrix

    def _scheme(self, tensors: Tensors, part: Part) -> Scheme:
        """A held matrix's scheme. If there is only one it is that, since targets may use yet other names."""
        entry = tensors.entries.get(part.name) or tensors.entries[f"{part.name}_packed"]
        found = self.schemes.get(self.targets.first([part.module, entry.name.rpartition(".")[0]], self._class(part)))
        if (scheme := found or _shared(list(self.schemes.values()))) is None:
            raise CheckpointError(f"{tensors.source}: {entry.name} is quantised, but none of the config_groups has it")
        return scheme

    def _class(self, part: Part) -> str:
        return self.classes.get(part.module, "Linear")


def _shared(values: list[Any]) -> Any:
    """The value that all have, or None."""
    return values[0] if len(set(values)) == 1 else None


def _zeros(tensors: Tensors, name: str, scheme: Scheme, cells: tuple[int, int]) -> np.ndarray:
    """Each cell's zero point. If they are packed, it is along the outputs."""
    if f"{name}_zero_point" not in tensors.entries:
        return np.zeros(cells, np.int8)
    zeros = tensors.read(f"{name}_zero_point").reshape(-1, cells[1])
    return _signed(zeros.T, scheme.bits).T[: cells[0]] if zeros.dtype == np.int32 else zeros


def _signed(packed: np.ndarray, bits: int) -> np.ndarray:
    """The integers in packed words, which hold each plus half of its range."""
    codes = words.codes(packed) if bits == 4 else np.ascontiguousarray(packed).view(np.uint8)
    return (codes - np.uint8(1 << bits - 1)).view(np.int8)


def _offset_codes(values: np.ndarray, name: str) -> np.ndarray:
    if (codes := values.view(np.uint8) + np.uint8(8)).max() > 15:
        raise CheckpointError(f"{name} has values that do not fit in 4 bits")
    return codes
