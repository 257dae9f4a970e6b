"""Powers and logarithms of constants that reach a reply. They are worked out in decimal, since C libraries differ."""

import decimal
import functools

_CONTEXT = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN, traps=[])


def log(x: float) -> float:
    return float(_CONTEXT.ln(decimal.Decimal(x)))


@functools.lru_cache(maxsize=1024)  # a beam search asks for the same few in each round
def power(base: float, exponent: float) -> float:
    """`base ** exponent`, for a base above zero."""
    return float(_CONTEXT.exp(_CONTEXT.multiply(_CONTEXT.ln(decimal.Decimal(base)), decimal.Decimal(exponent))))
