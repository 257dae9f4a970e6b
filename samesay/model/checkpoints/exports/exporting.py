"""Writes a model as a folder that transformers opens."""

import json
import logging
import os
from typing import Literal, NamedTuple

import jax

from samesay import checks
from samesay.errors import InputError
from samesay.model.checkpoints import destinations
from samesay.model.checkpoints.checkpoint import Pretrained
from samesay.model.checkpoints.exports import exact, packing
from samesay.model.checkpoints.exports.conversion import Conversion
from samesay.model.checkpoints.exports.description import CONFIG, Description, PartOfMore
from samesay.model.files import buckets
from samesay.model.files.writing import write_shards
from samesay.model.lora import adapting, peft_format
from samesay.model.lora.adapter import Adapter
from samesay.model.parameters import is_quantised, linears

logger = logging.getLogger(__name__)
LAYOUTS = "widened", "gptq"
SHARD_GB = 5


class Exported(NamedTuple):
    """What `export` wrote."""

    layout: str  # "float" for a model that was not quantised, or else "widened" or "gptq"
    dtype: str  # of its floats
    adapter: Literal["merged", "beside"] | None
    size: int  # bytes, of all its files


@jax.core.eval_context()
def export(
    loaded: Pretrained,
    folder: str | os.PathLike[str],
    *,
    adapter: Adapter | str | os.PathLike[str] | None = None,
    merge: bool = True,
    layout: str | None = None,
    shard_gb: float = SHARD_GB,
) -> Exported:
    """Writes a model, with its tokenizer and chat template, as a folder that transformers opens: whole, or not at all.

    samesay loads it too, with the same weights and fingerprint.

    Args:
        loaded: What `load` or `with_weights` gives.
        folder: A folder or a gs:// URL that does not exist yet, or is empty.
        adapter: A LoRA adapter, or what `Adapter.load` takes.
        merge: Whether to add the adapter into the weights. If not, it goes beside them in PEFT's format.
        layout: For a quantised model, "widened" to floats, or "gptq" to keep int4. Without it, it is widened with a
            warning.
        shard_gb: The most gigabytes of tensors in one file.
    """
    return Export(folder, adapter, merge, layout, shard_gb).write(loaded)


class Export:
    """The arguments of `export` but the model, checked, so that no model is loaded for an export that cannot be."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        adapter: Adapter | str | os.PathLike[str] | None,
        merge: bool,
        layout: str | None,
        shard_gb: float,
    ) -> None:
        self._merge, self._layout = checks.flag("merge", merge), layout
        self._shard_bytes = checks.real("shard_gb", shard_gb, "above 0", lambda x: x > 0) * 1e9
        if not isinstance(layout, str | None) or layout not in (None, *LAYOUTS):
            raise InputError(f"layout must be {' or '.join(LAYOUTS)}, but is {layout!r:.80}")
        if not isinstance(adapter, Adapter | str | os.PathLike | None):
            raise InputError(f"adapter must be an Adapter, a folder or a hub name, but is {adapter!r:.80}")
        if adapter is None and not merge:
            raise InputError("merge is off, which puts an adapter beside the weights, but no adapter is given")
        if adapter is not None and merge and layout == "gptq":
            raise InputError(
                "an adapter cannot be merged into the gptq layout; turn merge off, or quantise a merged export"
            )
        self._path = destinations.locate_folder(folder)
        destinations.check_free(self._path)
        self._adapter = adapter if isinstance(adapter, Adapter | None) else Adapter.load(adapter)

    def write(self, loaded: Pretrained) -> Exported:
        _check(loaded)
        model, adapter = loaded.model, self._adapter
        if self._layout and not is_quantised(model):
            raise InputError(f"layout is {self._layout!r}, but the model is not quantised; load it with a quant")
        layout = self._layout or ("widened" if is_quantised(model) else "float")
        parts = {} if adapter is None else adapting.check(model, adapter)
        merged = parts if self._merge else {}
        description = Description(loaded, packing.settings(loaded) if layout == "gptq" else None)
        conversion = Conversion(model, description.stored_name, packed=layout == "gptq", merged=merged)
        beside = {} if adapter is None or self._merge else peft_format.contents(description.adapter(adapter), None)
        config = (json.dumps(description.config, indent=2, sort_keys=True) + "\n").encode()
        self._warn(loaded, description)

        def write(folder: buckets.AnyPath) -> None:
            arrays = conversion.arrays(kept := exact.Writer(folder))
            write_shards(folder, conversion.headers, arrays, self._shard_bytes)
            next(arrays, None)  # which checks the shared tensors after the last one written
            kept.finish(None if merged else loaded.provenance)
            # No reader opens a folder that has no config, so that goes last.
            for name, content in (description.files | beside | {CONFIG: config}).items():
                destinations.write_file(folder, name, content)
            sizes.append(sum(map(buckets.size, _visible_files(folder))))

        sizes: list[int] = []
        with buckets.failing_as(f"could not write {self._path}"):
            destinations.write_there(self._path, write)
        return Exported(layout, model.dtype, "merged" if merged else "beside" if beside else None, sizes[-1])

    def _warn(self, loaded: Pretrained, description: Description) -> None:
        if is_quantised(loaded.model) and not self._layout:
            other = "; the layout gptq keeps them in 4 bits" if loaded.quant == "int4" else ""
            logger.warning("the %s weights are widened to %s%s", loaded.quant or "quantised", loaded.model.dtype, other)
        if isinstance(loaded.model, PartOfMore):
            logger.warning("the export is the language model alone, of the type %s", description.config["model_type"])
        if description.config.get("auto_map"):
            logger.warning("the config's auto_map names Python files, which are not exported; copy any that you need")


def _visible_files(folder: buckets.AnyPath) -> list[buckets.AnyPath]:
    return [path for path in buckets.files_under(folder) if not path.name.startswith(".")]


def _check(loaded: Pretrained) -> None:
    if not isinstance(loaded, Pretrained):
        raise InputError(
            f"export takes what samesay.model.load gives, or with_weights(loaded, params), not {loaded!r:.80}"
        )
    if any(layer.lora is not None for layer in linears(loaded.model)):
        raise InputError("the model has an adapter attached; export the plain model, and pass adapter=")
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(loaded.model)):
        raise InputError("the model's weights have been donated or deleted; load it again, and use with_weights")
    if loaded.model.mesh is not None and loaded.model.mesh.is_multi_process:
        raise InputError("a model that is spread over several processes cannot be exported; export it from one")
