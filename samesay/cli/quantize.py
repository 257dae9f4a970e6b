"""Quantise a model, and save it as a folder that every command opens with --model."""

import argparse

from samesay.cli import flags, terminal
from samesay.compilation import keep_compilations
from samesay.errors import InputError
from samesay.lab.quantizing import Gptq, quantize
from samesay.model.checkpoints import destinations, stored
from samesay.model.files import buckets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder, a GGUF file or a gs:// URL")
    parser.add_argument("out", help="a folder or a gs:// URL that does not exist yet, or is empty")
    parser.add_argument("--quant", default="int4", help="int8, int4 or nf4 (default: int4)")
    parser.add_argument("--bits", type=int, help="for int4: 3 or 4 (default: 4); both take the same room")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--dtype", help="the default for the saved model's cache (default: the checkpoint's)")
    group = parser.add_argument_group("GPTQ, for int4")
    group.add_argument("--calibration", metavar="FILE", help="text to calibrate on; without it, weights are rounded")
    group.add_argument("--window", type=int, help=f"tokens in each piece of the text (default: {Gptq.window})")
    group.add_argument("--windows", type=int, help=f"how many pieces (default: {Gptq.windows})")
    group.add_argument("--damping", type=float, help=f"more follows the text less closely (default: {Gptq.damping})")
    group.add_argument("--act-order", action=argparse.BooleanOptionalAction, help="strongest inputs first (default)")


def run(options: argparse.Namespace) -> int:
    settings = flags.given(options, Gptq)
    if settings and options.calibration is None:
        raise InputError(f"--{next(iter(settings)).replace('_', '-')} is for GPTQ, which needs --calibration")
    gptq = None if options.calibration is None else Gptq(text=terminal.read_text(options.calibration), **settings)
    out = destinations.check(options.out)
    keep_compilations()
    arguments = {"bits": options.bits, "gptq": gptq, "revision": options.revision, "dtype": options.dtype}
    stored.write(quantize(options.model, options.quant, **arguments), out)
    terminal.note(f"Wrote {options.out}: {sum(map(buckets.size, buckets.files_under(out))) / 1e6:.0f} MB")
    return 0
