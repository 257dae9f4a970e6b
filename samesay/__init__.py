"""LLM inference in JAX where the same request and seed give the same tokens and the same logprob bits."""

import importlib
from typing import TYPE_CHECKING, Any

from samesay.errors import CheckpointError, EngineError, Error, InputError, ReplayError, ServerError
from samesay.version import __version__

if TYPE_CHECKING:
    from samesay import cache, decode, lab, model, quant
    from samesay.decode import Sampling
    from samesay.decode.guard import Guard
    from samesay.serving import Chunk, Engine, Handle, Reply, Stats, ToolCall, Vote, best_of, load, vote
    from samesay.serving.rpc.client import AsyncClient, Client, ModelInfo

__all__ = [
    "AsyncClient",
    "CheckpointError",
    "Chunk",
    "Client",
    "Engine",
    "EngineError",
    "Error",
    "Guard",
    "Handle",
    "InputError",
    "ModelInfo",
    "ReplayError",
    "Reply",
    "Sampling",
    "ServerError",
    "Stats",
    "ToolCall",
    "Vote",
    "__version__",
    "best_of",
    "cache",
    "decode",
    "lab",
    "load",
    "model",
    "quant",
    "vote",
]
_HOMES = {"Sampling": "decode", "Guard": "decode.guard"}
_HOMES |= dict.fromkeys(("AsyncClient", "Client", "ModelInfo"), "serving.rpc.client")


def __getattr__(name: str) -> Any:
    """JAX is imported on first use, so that the command can set itself up before that."""
    if name not in __all__:
        raise AttributeError(f"module 'samesay' has no attribute {name!r}")
    if name in ("cache", "decode", "lab", "model", "quant"):
        return importlib.import_module(f"samesay.{name}")
    return getattr(importlib.import_module(f"samesay.{_HOMES.get(name, 'serving')}"), name)


def __dir__() -> list[str]:
    return __all__
