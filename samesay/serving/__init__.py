"""The engine: requests in, replies out."""

from samesay.serving.choosing import Vote, best_of, vote
from samesay.serving.engine import Engine, load
from samesay.serving.handle import Handle
from samesay.serving.replies import Chunk, Reply, ToolCall
from samesay.serving.worker import Stats

__all__ = ["Chunk", "Engine", "Handle", "Reply", "Stats", "ToolCall", "Vote", "best_of", "load", "vote"]
