"""Numbers as people, programs and spreadsheets write them."""

import decimal
import re

_SIGN = r"(?:(?<![\w)])[-+][$€£]?)?"  # but not the one in 7-4
_FIRST_GROUP = r"(?!0)\d{1,3}"
# A whole part, and then any fraction. The first form that fits is the one meant, so 1,200 is over 1 and 1.200 is not.
_FORMS = (
    rf"{_FIRST_GROUP}(?:,\d{{3}})+(?!\d)(?:\.\d+)?",  # 1,200.5
    rf"{_FIRST_GROUP}(?:[ '\u2019\u00a0\u2009\u202f]\d{{3}})+(?!\d)(?:[.,]\d+)?",  # 1 200,5
    rf"{_FIRST_GROUP}(?:(?:\.\d{{3}})+,\d+|(?:\.\d{{3}}){{2,}}(?!\d))",  # 1.200,5 and 1.200.000
    r"(?<!\d,)\d+,\d+(?![,.]?\d)",  # 2,5, but not the list 2,5,7
    r"(?:\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?",  # 2.5 and .5
)
_POWER = r"(?:[eE]| ?(?:[x\u00d7*]|\\times|\\cdot) ?10\^)"  # 1e-05, or 1 x 10^-5
NUMBER = re.compile(
    rf"(?P<sign>{_SIGN})(?P<digits>{'|'.join(_FORMS)})"
    rf"(?:{_POWER}(?P<exponent>[-+]?\d+|\{{[-+]?\d+\}})|/(?P<divisor>\d+))?"
)
_MOST_ZEROS = 400  # that are written out, which is enough for any float


def plain(number: re.Match[str]) -> str:
    """The one spelling of the value of a match of `NUMBER`."""
    digits = number["digits"]
    point = "," if has_decimal_comma(number) else "." if digits.count(".") == 1 else ""
    whole, _, fraction = digits.partition(point) if point else (digits, "", "")
    sign, exponent = "-" * number["sign"].startswith("-"), (number["exponent"] or "0").strip("{}")
    context = decimal.Context(len(digits) + 30, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])
    value = context.create_decimal(f"{sign}{''.join(filter(str.isdecimal, whole))}.{fraction}e{exponent}")
    value = context.plus(context.divide(value, decimal.Decimal(number["divisor"] or 1))).normalize(context)  # -0 is 0
    return f"{value:f}" if abs(value.adjusted()) <= _MOST_ZEROS else f"{value:e}"


def has_decimal_comma(number: re.Match[str]) -> bool:
    """Whether a number's comma cannot be one between thousands. Nobody groups the digits before an exponent."""
    digits = number["digits"]
    return (
        digits.count(",") == 1
        and "." not in digits.partition(",")[2]
        and (number["exponent"] is not None or not re.fullmatch(_FORMS[0], digits))
    )


def readings(number: re.Match[str]) -> tuple[str, str] | None:
    """The values that a number like 1.200 has in different countries, each spelled so as to leave no doubt."""
    if not (found := re.fullmatch(rf"({_FIRST_GROUP})[.,](\d{{3}})", number["digits"])) or number["exponent"]:
        return None
    whole, rest = "-" * number["sign"].startswith("-") + found[1], found[2]
    return whole + rest, f"{whole}.{rest}0"
