"""Quantise a model, and save it as a folder that every command opens with --model."""

import argparse

from samesay.cli import flags, terminal
from samesay.compilation import keep_compilations
from samesay.errors import InputError
from samesay.lab import Gptq, quantize
from samesay.model.checkpoints import destinations, stored
from samesay.model.files import buckets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=flags.MODEL_HELP)
    parser.add_argument("out", help=flags.OUT_HELP)
    parser.add_argument("--quant", default="int4", help="int8, int4 or nf4 (default: int4)")
    parser.add_argument("--bits", type=int, help="for int4: 3 or 4 (default: 4); both take the same room")
    parser.add_argument("--revision", help=flags.REVISION_HELP)
    parser.add_argument("--dtype", help="the default for the saved model's cache (default: the checkpoint's)")
    group, switch = parser.add_argument_group("GPTQ, which int4 gets by default"), argparse.BooleanOptionalAction
    group.add_argument("--no-gptq", action="store_true", help="round plainly instead: seconds, but further off")
    group.add_argument("--calibration", metavar="FILE", help="text to calibrate on (default: the model writes its own)")
    group.add_argument("--seed", type=int, help="decides the text that the model writes (default: 0)")
    group.add_argument("--window", type=int, help=f"tokens in each piece of the text (default: {Gptq.window})")
    group.add_argument("--windows", type=int, help=f"how many pieces; fewer are quicker (default: {Gptq.windows})")
    group.add_argument("--damping", type=float, help=f"more follows the text less closely (default: {Gptq.damping})")
    group.add_argument("--act-order", action=switch, help="strongest inputs first (default)")
    group.add_argument("--correct-drift", action=switch, help="make up for earlier layers' errors (default)")
    group.add_argument(
        "--int8-share", type=float, help=f"the most weights to hold in int8 (default: {Gptq.int8_share})"
    )


def run(options: argparse.Namespace) -> int:
    gptq = _gptq(options)
    out = destinations.check(options.out)
    keep_compilations()
    arguments = {"bits": options.bits, "gptq": gptq, "revision": options.revision, "dtype": options.dtype}
    quantised = quantize(options.model, options.quant, **arguments)
    if gptq:
        terminal.note("Saving...")
    stored.write(quantised, out)
    terminal.note(f"Wrote {options.out}: {sum(map(buckets.size, buckets.files_under(out))) / 1e6:.0f} MB")
    return 0


def _gptq(options: argparse.Namespace) -> Gptq | None:
    settings = flags.given(options, Gptq)
    given = ["calibration"] * (options.calibration is not None) + list(settings)
    if options.no_gptq and given:
        raise InputError(f"{flags.flag_of(given[0])} is for GPTQ, which --no-gptq turns off")
    if options.no_gptq or (options.quant != "int4" and not given):
        return None
    return Gptq(text=None if options.calibration is None else terminal.read_text(options.calibration), **settings)
