"""Keys, sampling, the step and a whole generation, as pure functions."""

from samesay.decode.draws import Drawn, Draws, Row, make_draws
from samesay.decode.generating import Generated, generate
from samesay.decode.keys import digest
from samesay.decode.processors import History
from samesay.decode.sampling import Sampling
from samesay.decode.stepping import step

__all__ = ["Drawn", "Draws", "Generated", "History", "Row", "Sampling", "digest", "generate", "make_draws", "step"]
