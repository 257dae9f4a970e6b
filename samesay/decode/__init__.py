"""Decoding as pure functions: a kit for loops of your own, a whole generation, and the engine's step."""

from samesay.decode.drawing import draw
from samesay.decode.draws import Drawn, Draws, Row, make_draws
from samesay.decode.generating import Generated, generate
from samesay.decode.keys import digest
from samesay.decode.kit import State, advance, prefill, rewind, take
from samesay.decode.processors import History
from samesay.decode.sampling import Sampling
from samesay.decode.steering import Steer
from samesay.decode.stepping import step

__all__ = [
    "Drawn",
    "Draws",
    "Generated",
    "History",
    "Row",
    "Sampling",
    "State",
    "Steer",
    "advance",
    "digest",
    "draw",
    "generate",
    "make_draws",
    "prefill",
    "rewind",
    "step",
    "take",
]
