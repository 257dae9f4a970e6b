"""Markdown tables of rates and their ratios, and plots."""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Iterator

import matplotlib
from matplotlib.figure import Figure


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*headings: str) -> None:
    print()
    row(*headings)
    row(*["---"] * len(headings))


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compare(first: Callable[[], float], second: Callable[[], float], rounds: int) -> tuple[str, str, str]:
    return summary([(first(), second()) for _ in range(rounds + 1)][1:])  # the first round warms up


def summary(pairs: list[tuple[float, float]]) -> tuple[str, str, str]:
    """Each one's median rate, and the ratio within a round."""
    ours, theirs = (f"{statistics.median(rates):.1f}" for rates in zip(*pairs, strict=True))
    return ours, theirs, spread([a / b for a, b in pairs], 2)


@contextlib.contextmanager
def picture(options: argparse.Namespace, name: str, width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        yield (figure := Figure((width, height), layout="constrained"))
        options.pictures.mkdir(parents=True, exist_ok=True)
        figure.savefig(path := options.pictures / f"{name}.png", dpi=90)
    print(f"\nThe plot is {path}.")
