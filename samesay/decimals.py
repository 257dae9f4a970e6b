"""Powers and logarithms of constants that reach a logit. They are worked out in decimal, since C libraries differ."""

import decimal

_CONTEXT = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN, traps=[])


def log(x: float) -> float:
    return float(_CONTEXT.ln(decimal.Decimal(x)))


def power(base: float, exponent: float) -> float:
    """`base ** exponent`, for a base above zero."""
    return float(_CONTEXT.exp(_CONTEXT.multiply(_CONTEXT.ln(decimal.Decimal(base)), decimal.Decimal(exponent))))
