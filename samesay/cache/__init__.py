"""The paged KV cache and the layout of a batch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samesay.cache.batch import Batch, Span, make_batch
    from samesay.cache.kv import KVCache

__all__ = ["Batch", "KVCache", "Span", "make_batch"]


def __getattr__(name: str) -> Any:
    """JAX is imported on first use, so that the scheduler can have `spec`, `pool` and `budget` without it."""
    if name not in __all__:
        raise AttributeError(f"module 'samesay.cache' has no attribute {name!r}")
    return getattr(importlib.import_module("samesay.cache.kv" if name == "KVCache" else "samesay.cache.batch"), name)


def __dir__() -> list[str]:
    return __all__
