"""Loads the model, the drafter and the adapters that a command's flags name."""

import argparse
import os

from jax.sharding import Mesh

from samesay import storage
from samesay.cli import flags, processes
from samesay.compilation import keep_compilations
from samesay.errors import InputError
from samesay.model import Adapter, Pretrained
from samesay.model.checkpoints import loading
from samesay.model.layers.pages import check_page_size
from samesay.serving.config import EngineConfig
from samesay.serving.core import Core
from samesay.serving.engine import Engine
from samesay.serving.speculative.loading import Draft, Drafting


def read_adapters(options: argparse.Namespace) -> dict[str, Adapter]:
    return {name: Adapter.load(source) for name, source in adapter_sources(options).items()}


def adapter_sources(options: argparse.Namespace) -> dict[str, str]:
    """The adapters of --load-adapter, by name; and that of --adapter, named by its source unless it is one of them."""
    sources: dict[str, str] = {}
    for text in getattr(options, "load_adapter", None) or ():
        is_named = "=" in text and not os.path.isdir(text) and not storage.as_url(text)
        name, source = text.split("=", 1) if is_named else (text, text)
        if sources.setdefault(name, source) != source:
            raise InputError(f"--load-adapter has the name {name!r} twice")
    if chosen := getattr(options, "adapter", None):
        sources.setdefault(chosen, chosen)
    return sources


def load_engine(options: argparse.Namespace, config: EngineConfig) -> Engine:
    adapters, (pretrained, draft) = read_adapters(options), load_with_draft(options)
    return Engine(pretrained, config, options.kv_quant, draft, adapters)


def load_core(options: argparse.Namespace, config: EngineConfig, mesh: Mesh | None = None) -> Core:
    """The core for a command whose requests come to the first process alone. `mesh` overrides --mesh."""
    adapters, (pretrained, draft) = read_adapters(options), load_with_draft(options, mesh)
    return Core(pretrained, config, options.kv_quant, draft, adapters=adapters, led=True)


def load_with_draft(options: argparse.Namespace, mesh: Mesh | None = None) -> tuple[Pretrained, Draft | None]:
    drafting = Drafting(options.draft, options.draft_quant, options.draft_tokens, options.draft_vocabulary)
    pretrained = _load_model(options, mesh)
    return pretrained, drafting.load(pretrained, flags.model_name(options), options.revision)


def _load_model(options: argparse.Namespace, mesh: Mesh | None = None) -> Pretrained:
    check_page_size(getattr(options, "page_size", None) or EngineConfig.page_size, options.kv_quant)
    keep_compilations()
    return loading.open_model(
        flags.model_name(options),
        revision=options.revision,
        dtype=options.dtype,
        quant=options.quant,
        mesh=mesh if mesh is not None or options.mesh is None else processes.mesh_of(options.mesh),
        invariant=options.invariant is not False,
        max_context=getattr(options, "max_context", None),
        kv_quant=options.kv_quant,
    )
