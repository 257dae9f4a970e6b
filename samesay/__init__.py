"""LLM inference in JAX where the same request and seed give the same tokens and the same logprob bits."""

import importlib
from typing import TYPE_CHECKING, Any

from samesay.errors import CheckpointError, EngineError, Error, InputError, ReplayError, ServerError
from samesay.version import __version__

if TYPE_CHECKING:
    from samesay import cache, decode, lab, model, quant
    from samesay.decode import Sampling, Steer
    from samesay.decode.guard import Guard
    from samesay.serving.engine import Engine, load
    from samesay.serving.execution.stats import Stats
    from samesay.serving.inputs.suggested import Suggested
    from samesay.serving.outputs.choosing import Vote, best_of, vote
    from samesay.serving.outputs.handle import Handle
    from samesay.serving.outputs.replies import Chunk, Likelihood, Reply, ToolCall
    from samesay.serving.server.grpc.client import AsyncClient, Client, ModelInfo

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
    "Likelihood",
    "ModelInfo",
    "ReplayError",
    "Reply",
    "Sampling",
    "ServerError",
    "Stats",
    "Steer",
    "Suggested",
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
_PACKAGES = "cache", "decode", "lab", "model", "quant"
_HOMES = {
    "decode": ("Sampling", "Steer"),
    "decode.guard": ("Guard",),
    "serving.outputs.choosing": ("Vote", "best_of", "vote"),
    "serving.engine": ("Engine", "load"),
    "serving.inputs.suggested": ("Suggested",),
    "serving.outputs.handle": ("Handle",),
    "serving.outputs.replies": ("Chunk", "Likelihood", "Reply", "ToolCall"),
    "serving.server.grpc.client": ("AsyncClient", "Client", "ModelInfo"),
    "serving.execution.stats": ("Stats",),
}


def __getattr__(name: str) -> Any:
    """JAX is imported on first use, so that the command can set itself up before that."""
    if name in _PACKAGES:
        return importlib.import_module(f"samesay.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"samesay.{home}"), name)
    raise AttributeError(f"module 'samesay' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
