"""The kernels in stock XLA, beside the native ones."""

import argparse
import functools
import os
from unittest import mock

from speed import WORK
from tables import compare, row, table
from work import FORMATS

import samesay


def fallback(options: argparse.Namespace) -> None:
    table("work", "format", "xla tokens/s", "native", "ratio")
    for name in options.formats:
        load = functools.partial(samesay.load, options.small, num_pages=400, **FORMATS[name][1])
        with mock.patch.dict(os.environ, SAMESAY_KERNELS="xla"):
            stock = load()
        with stock, load() as native:
            for work in WORK[:3]:
                rates = (functools.partial(work.ours, engine) for engine in (stock, native))
                row(work.label, name, *compare(*rates, options.rounds))
