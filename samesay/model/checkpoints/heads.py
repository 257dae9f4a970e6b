"""Loads a draft head for a model that is already loaded."""

import dataclasses
from typing import Any

import jax
import numpy as np

from samesay.errors import CheckpointError, InputError
from samesay.model.causal import CausalLM
from samesay.model.checkpoints.checkpoint import Target
from samesay.model.checkpoints.loading import Source
from samesay.model.checkpoints.weights import Reader, fill
from samesay.model.files.folder import Files
from samesay.model.files.tensors import Tensors, shards
from samesay.model.heads import Eagle3, Head
from samesay.model.layers import Linear
from samesay.model.shortlists import set_shortlist

_OFFSETS = "d2t"  # what EAGLE adds to the number of each of its outputs, to get a token
_KEPT = "t2d"  # which tokens those are, for training


def load_multi_token(files: Files, target: CausalLM, quant: str | None) -> Head:
    """The head that a checkpoint carries beside the model. Of several, it is the first."""
    if not isinstance(head := target.multi_token_head(), Head):
        raise InputError(
            f"only Qwen3-Next, Qwen3.5 and DeepSeek-V3 have a multi-token head, not {target.config.family}"
        )
    source = Source(files, Target(target.mesh))
    if not source.is_original:
        raise InputError(f'{files.name} does not keep a multi-token head; name the original, as in draft="mtp:NAME"')
    tensors = source.safetensors()
    if not any(name in tensors.entries for slot in jax.tree.leaves(head.norm) for name in slot.tensors):
        raise CheckpointError(f'{files.name} was saved without its multi-token head; use draft="mtp:NAME" for another')
    reader = Reader(tensors, source.layout, head.config.experts)
    return _filled(head, target, reader, quant, [(head.embedding, target.embedding), (head.head, target.head)])


def load_eagle(files: Files, target: CausalLM, quant: str | None) -> Head:
    config = Eagle3.config_for(fields := files.fields("config.json"), target.config)
    fields.require("quantization_config", None)
    tensors = Tensors(files.name, shards(files, None))
    tensors.entries = {Eagle3.tensor_name(name): entry for name, entry in tensors.entries.items()}
    if config.vocabulary != target.config.vocabulary:
        sizes = f"{config.vocabulary} tokens, not {target.config.vocabulary}"
        raise CheckpointError(f"{files.name} is a head for a model of {sizes}")
    shares = f"{Eagle3.embedding_name}.weight" not in tensors.entries and config.hidden == target.config.hidden
    tokens = np.arange(config.outputs)
    if config.outputs < config.vocabulary:
        tensors.require(_OFFSETS, tokens.shape, ("I64", "I32"))
        tokens = tokens + tensors.read(_OFFSETS)
        if tokens.min() < 0 or tokens.max() >= config.vocabulary:
            raise CheckpointError(f"{files.name}: {_OFFSETS} leads outside the vocabulary")
    blank = Eagle3(dataclasses.replace(config, context=target.config.context))
    reader = Reader(tensors, None, 0)
    head = _filled(blank, target, reader, quant, [(blank.embedding, target.embedding)] * shares)
    reader.warn_of_unused({_OFFSETS, _KEPT, *(name for slot in jax.tree.leaves(blank) for name in slot.tensors)})
    set_shortlist(head, tokens)
    return head


def _filled(
    blank: Head, target: CausalLM, reader: Reader, quant: str | None, shared: list[tuple[Linear | None, Linear | None]]
) -> Any:
    """The head with its weights. The first of each `shared` pair takes the matrix of the second."""
    blank.kernels, blank.dtype, blank.mesh = target.kernels, target.dtype, target.mesh
    blank.end_tokens, reader.empty = target.end_tokens, blank
    theirs = {id(own.matrix): other.matrix for own, other in shared if own is not None and other is not None}
    reader.require([slot for slot in jax.tree.leaves(blank) if id(slot) not in theirs])
    return fill(blank, lambda slot: theirs[id(slot)] if id(slot) in theirs else reader.convert(slot, quant))
