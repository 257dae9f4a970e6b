"""Write a model, and an adapter if you give one, as a folder that transformers opens."""

import argparse

from samesay.cli import flags, terminal
from samesay.compilation import keep_compilations
from samesay.model.checkpoints.exports.exporting import SHARD_GB, Export
from samesay.model.checkpoints.loading import open_model

_WEIGHTS = {"float": "in {dtype}", "widened": "{quant} widened to {dtype}", "gptq": "{quant} in the GPTQ layout"}
_ADAPTERS = {None: "", "merged": ", with the adapter merged in", "beside": ", with the adapter beside it"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=flags.MODEL_HELP)
    parser.add_argument("out", help=flags.OUT_HELP)
    parser.add_argument("--revision", help=flags.REVISION_HELP)
    parser.add_argument("--dtype", help=flags.DTYPE_HELP)
    parser.add_argument("--quant", help="int8, int4 or nf4 quantises the weights first")
    parser.add_argument("--layout", help="for a quantised model: widened to floats (the default), or gptq for int4")
    parser.add_argument("--adapter", help=flags.ADAPTER_HELP)
    parser.add_argument(
        "--no-merge", dest="merge", action="store_false", help="put the adapter beside the weights, not into them"
    )
    parser.add_argument(
        "--shard-gb", type=float, default=SHARD_GB, help=f"the most gigabytes in one file (default: {SHARD_GB})"
    )


def run(options: argparse.Namespace) -> int:
    export = Export(options.out, options.adapter, options.merge, options.layout, options.shard_gb)
    keep_compilations()
    loaded = open_model(options.model, revision=options.revision, dtype=options.dtype, quant=options.quant)
    written = export.write(loaded)
    weights = _WEIGHTS[written.layout].format(dtype=written.dtype, quant=loaded.quant or "quantised weights")
    terminal.note(f"Wrote {options.out}: {written.size / 1e6:.0f} MB, {weights}{_ADAPTERS[written.adapter]}")
    return 0
