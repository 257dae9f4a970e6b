"""What a model is, whether it loads and what it needs, from its small files alone."""

import dataclasses
import os
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from samesay import checks, memory
from samesay.errors import CheckpointError, InputError
from samesay.model import CausalLM
from samesay.model.causal import KV_QUANTS
from samesay.model.checkpoints.checkpoint import Target
from samesay.model.checkpoints.loading import Source, dtype_name
from samesay.model.files.folder import Files
from samesay.quant.rounding import GROUP_SIZES
from samesay.serving.config import EngineConfig

_CONTEXTS = 4096, 32768


class CacheSize(NamedTuple):
    """The pool that one sequence of this many tokens needs, in bytes."""

    context: int
    plain: int
    int8: int | None  # None if the model refuses that `kv_quant`
    int4: int | None
    int3: int | None


@dataclasses.dataclass(frozen=True)
class Needs:
    """What `needs` found, with sizes in bytes. If the small files cannot be read, it has only the first two fields."""

    model: str
    obstacle: str | None  # why it does not load as it is
    architecture: str | None = None
    parameters: int | None = None
    layers: int | None = None
    context: int | None = None
    longest_context: int | None = None  # with max_context, which for longrope is more
    dtype: str | None = None
    recipe: dict[str, Any] | None = None  # how it comes quantised
    download: int | None = None  # of the weights' files
    chat_template: bool = False
    tool_format: str | None = None
    kernels: str | None = None
    free_memory: int | None = None  # on the first device, if that is known
    weights: dict[str, int] = dataclasses.field(default_factory=dict)  # as stored, and by `quant`
    cache: tuple[CacheSize, ...] = ()


def needs(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    max_context: int | None = None,
) -> Needs:
    """Reads a model's config, tokenizer and list of files. It cannot tell whether the weights themselves are sound."""
    wanted, name = dtype_name(dtype), os.fspath(model)
    max_context = None if max_context is None else checks.integer("max_context", max_context, 1)
    try:
        source = Source(Files(model, revision), Target(max_context=max_context))
    except CheckpointError as error:
        return Needs(name, str(error))
    checkpoint, footprint = source.checkpoint, source.footprint(wanted)
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    longest = EngineConfig(max_context=max_context).context(config.context if max_context else config.most_context)
    empty, room = checkpoint.empty(footprint.dtype, tied=config.tied), memory.room_for_weights(jax.local_devices()[:1])
    download, obstacle = None, None
    try:
        download = source.download_size()
        source.check_memory(footprint, None)
    except (CheckpointError, memory.TooLarge) as error:
        obstacle = str(error)
    return Needs(
        name,
        obstacle,
        architecture=checkpoint.fields.text("model_type"),
        parameters=footprint.parameters,
        layers=config.layers,
        context=config.context,
        longest_context=config.most_context,
        dtype=footprint.dtype,
        recipe=source.recipe,
        download=download,
        chat_template=tokenizer.chat_fingerprint is not None,
        tool_format=tokenizer.tool_format if tokenizer.chat_fingerprint else None,
        kernels=empty.kernels.name,
        free_memory=room if isinstance(room, int) else None,
        weights={"stored": footprint.size(None)} | {form: footprint.size(form) for form in GROUP_SIZES},
        cache=tuple(_cache(empty, count) for count in (*(x for x in _CONTEXTS if x < longest), longest)),
    )


def _cache(model: CausalLM, context: int) -> CacheSize:
    def size(kv_quant: str | None) -> int:
        config = EngineConfig(max_batch=1).resolve(context, 1, model.groups(kv_quant).specs)
        pages = dataclasses.replace(config, num_pages=config.pages_needed(context)).pool_pages
        return model.pool_shapes(pages, config.page_size, kv_quant).nbytes

    def unless_refused(kv_quant: str) -> int | None:
        try:
            return size(kv_quant)
        except InputError:  # from a kind of page that cannot be quantised
            return None

    return CacheSize(context, size(None), *map(unless_refused, KV_QUANTS))
