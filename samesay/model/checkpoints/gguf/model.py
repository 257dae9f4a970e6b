"""Opens the GGUF files of one model, from their headers alone."""

import functools
import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from gguf import GGMLQuantizationType

from samesay.errors import CheckpointError
from samesay.model.checkpoints.checkpoint import Checkpoint, Target
from samesay.model.checkpoints.gguf import architectures, blocks, header
from samesay.model.checkpoints.gguf.header import Stored
from samesay.model.checkpoints.gguf.metadata import Metadata
from samesay.model.checkpoints.gguf.tensors import GgufTensors
from samesay.model.checkpoints.gguf.vocabulary import Vocabulary
from samesay.model.files.buckets import AnyPath
from samesay.model.files.folder import Files

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}  # the other settings keep their names


class Gguf:
    """A model in GGUF, as an ordinary `checkpoint` and the `layout` of its quantised tensors."""

    def __init__(self, files: Files, target: Target | None) -> None:
        self._files, self._stored = files, dict[str, Stored]()
        # Each file, by what errors call it.
        self._parts = {(name if len(files.gguf) > 1 else files.name): name for name in files.gguf}
        values = self._read_headers()
        general = Metadata.under("general", values, files.name)
        general.require("type", "model")
        if (architecture := general.text("architecture")) not in architectures.ARCHITECTURES:
            raise CheckpointError(
                f"{files.name}: the GGUF architecture {architecture!r:.80} is not supported; these are: "
                f"{', '.join(architectures.ARCHITECTURES)}"
            )
        Metadata.under("prism", values, files.name).refuse_the_rest({})  # whose weights need rotated inputs
        if odd := next((x for x in self._stored.values() if not blocks.is_readable(x.kind)), None):
            raise CheckpointError(f"{odd.file}: tensor {odd.name!r:.80} is {odd.kind.name}, which is not supported")

        keys = Metadata.under(architecture, values, files.name)
        config, weights = architectures.config(keys, self._stored, self._vector)
        vocabulary = Vocabulary(values, files.name)
        marks = {"bos_token_id": vocabulary.start_token, "eos_token_id": vocabulary.end_tokens or None}
        config |= marks | {"pad_token_id": None, "dtype": self._dtype()}
        made = {"config.json": config, "generation_config.json": marks | _sampling(values, files.name)}
        contents = vocabulary.files | {name: json.dumps(x, indent=1).encode() for name, x in made.items()}
        self.checkpoint = Checkpoint(_Made(files.name, contents), target)
        self._tensors = GgufTensors(self.checkpoint, architecture, weights, self._rows)
        self.layout = self._tensors.layout()

    def tensors(self) -> GgufTensors:
        """The tensors, once the files are downloaded."""
        for name in self._files.gguf:
            self._files.find(name)
        return self._tensors

    def _read_headers(self) -> dict[str, Any]:
        """Notes every file's tensors, and gives the first one's metadata."""
        first: dict[str, Any] = {}
        for number, (shown, name) in enumerate(self._parts.items()):
            values, tensors = header.read(shown, self._files.size(name), functools.partial(self._files.read, name))
            split, first = Metadata.under("split", values, shown), first or values
            if (found := (split.natural("no", 0), split.natural("count", 1) or 1)) != (number, len(self._parts)):
                raise CheckpointError(
                    f"{shown} is part {found[0] + 1} of {found[1]}, but its name does not say so; "
                    "the parts must be named as llama-gguf-split names them"
                )
            for tensor in tensors:
                if self._stored.setdefault(tensor.name, tensor) is not tensor:
                    raise CheckpointError(f"{self._files.name} has the tensor {tensor.name!r:.80} twice")
        return first

    def _dtype(self) -> str:
        """The embedding's float type, if it has one. Otherwise float16 keeps the most of what is widened."""
        if (kind := self._stored["token_embd.weight"].kind) in blocks.FLOATS:
            return np.dtype(blocks.FLOATS[kind]).name
        return "bfloat16" if any(x.kind == GGMLQuantizationType.BF16 for x in self._stored.values()) else "float16"

    def _rows(self, tensor: Stored, first: int, count: int) -> np.ndarray:
        size = tensor.row_bytes
        content = self._files.read(self._parts[tensor.file], tensor.start + first * size, count * size)
        return np.frombuffer(content, np.uint8).reshape(count, size)

    def _vector(self, tensor: Stored) -> np.ndarray:
        return blocks.floats(tensor.kind, self._rows(tensor, 0, 1))[0]


class _Made(Files):
    """The small files that were made from a header, in a folder in memory."""

    def __init__(self, name: str, contents: Mapping[str, bytes]) -> None:
        with zipfile.ZipFile(memory := io.BytesIO(), "w") as writing:
            for file, content in contents.items():
                writing.writestr(file, content)
        archive = zipfile.ZipFile(memory)
        archive.filename = name  # for errors
        self.name, self.folder, self.hub, self.gguf = name, cast(AnyPath, zipfile.Path(archive)), None, []
        self._sizes = {file: len(content) for file, content in contents.items()}

    def sizes(self, under: str = "") -> dict[str, int]:
        return {} if under else self._sizes


def _sampling(values: Mapping[str, Any], file: str) -> dict[str, Any]:
    """The settings that a file recommends, as generation_config.json has them."""
    keys = Metadata.under("general.sampling", values, file)
    settings = {_SAMPLING.get(name, name): keys.get(name) for name in keys.values}
    if settings.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        settings["do_sample"] = settings.get("temperature") != 0
    if suppressed := Metadata.under("tokenizer.ggml", values, file).token_ids("suppress_tokens"):
        settings["suppress_tokens"] = suppressed
    return settings
