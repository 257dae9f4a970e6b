"""Pictures of evaluations."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from samesay.lab.evaluation import Evaluation
from samesay.lab.pictures.decoding import hide_x_axis
from samesay.lab.recall import Recall


def draw(figure: Any, evaluations: Sequence[Evaluation]) -> None:
    """A bar chart for each figure, a reliability diagram, and perplexity against cache size if budgets were tried."""
    import matplotlib

    height = 0.8 + 0.26 * len(evaluations)
    figure.set_size_inches(13, height + 4.4)
    top, bottom = figure.subfigures(2, 1, height_ratios=[height, 4.4])
    palette = matplotlib.colormaps["tab10" if len(evaluations) <= 10 else "tab20"]
    colours = [palette(i % palette.N) for i in range(len(evaluations))]
    _bars(top, evaluations, colours)
    left, right = bottom.subplots(1, 2)
    _reliability(left, evaluations, colours)
    if any(one.variant.kv_budget for one in evaluations):
        _budgets(right, evaluations)
    else:
        _trade_off(right, evaluations, colours)


def draw_recalls(figure: Any, recalls: Sequence[Recall]) -> None:
    """A row for each configuration, and a cell for each depth."""
    figure.set_size_inches(11, 1.3 + 0.4 * len(recalls))
    axes, depths = figure.subplots(), len(recalls[0].by_depth)
    axes.imshow([one.by_depth for one in recalls], cmap="viridis", vmin=0, vmax=1, aspect="auto")
    for row, one in enumerate(recalls):
        for depth, share in enumerate(one.by_depth):
            colour = "black" if share > 0.6 else "white"
            axes.text(depth, row, f"{share:.0%}", ha="center", va="center", color=colour, fontsize=9)
    axes.set_xticks([edge - 0.5 for edge in range(depths + 1)], [f"{edge / depths:.0%}" for edge in range(depths + 1)])
    axes.set_yticks(range(len(recalls)), [one.variant.label for one in recalls], fontsize=9)
    totals = [f"{one.recalled:.0%} in {one.cache_bytes / 1e6:.3g} MB" for one in recalls]
    axes.secondary_yaxis("right").set_yticks(range(len(recalls)), totals, fontsize=9)
    title = f"Facts recalled after {recalls[0].window:,} tokens, of {recalls[0].facts // depths} at each depth"
    axes.set(title=title, xlabel="where the fact stood, from the start of the context to its end")


def _bars(figure: Any, evaluations: Sequence[Evaluation], colours: list[Any]) -> None:
    columns = {
        "perplexity": ("{:.4g}", [one.perplexity for one in evaluations]),
        "KL, nats": ("{:.3g}", [one.kl for one in evaluations]),
        "top-1 agreement": ("{:.1%}", [one.top1 for one in evaluations]),
        "calibration error": ("{:.3f}", [one.ece for one in evaluations]),
        "weights, MB": ("{:.3g}", [one.weight_bytes / 1e6 for one in evaluations]),
        "cache, MB": ("{:.3g}", [one.cache_bytes / 1e6 for one in evaluations]),
        "tokens/s": ("{:.0f}", [one.tokens_per_second for one in evaluations]),
    }
    rows = range(len(evaluations))
    all_axes = figure.subplots(1, len(columns), sharey=True)
    for axes, (title, (form, values)) in zip(all_axes, columns.items(), strict=True):
        axes.bar_label(axes.barh(rows, values, color=colours), fmt=form, padding=2, fontsize=8)
        axes.set_title(title, fontsize=10, loc="left")
        hide_x_axis(axes)
    all_axes[0].set_yticks(rows, [one.variant.label for one in evaluations], fontsize=9)
    all_axes[0].invert_yaxis()


def _reliability(axes: Any, evaluations: Sequence[Evaluation], colours: list[Any]) -> None:
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":", label="perfectly calibrated")
    for one, colour in zip(evaluations, colours, strict=True):
        confidence, accuracy, _ = zip(*one.reliability, strict=True)
        axes.plot(confidence, accuracy, marker=".", linewidth=1, color=colour)
    axes.set(title="Reliability", xlabel="confidence in the most likely token", ylabel="how often it is right")
    axes.legend(frameon=False)


def _trade_off(axes: Any, evaluations: Sequence[Evaluation], colours: list[Any]) -> None:
    sizes = [(one.weight_bytes + one.cache_bytes) / 1e6 for one in evaluations]
    axes.scatter(sizes, [one.kl for one in evaluations], color=colours)
    axes.set(title="Quality against size", xlabel="weights and one window's cache, MB", ylabel="KL, nats")


def _budgets(axes: Any, evaluations: Sequence[Evaluation]) -> None:
    whole, curves = evaluations[0], dict[str, list[tuple[float, float]]]()
    for one in evaluations:
        if one.variant.kv_budget:
            name = dataclasses.replace(one.variant, keep=one.variant.keep or "attention").label
            name = name.replace(f"kv_budget={one.variant.kv_budget}, ", "")
            point = whole.cache_bytes / one.cache_bytes, 100 * (one.perplexity / whole.perplexity - 1)
            curves.setdefault(name, []).append(point)
    for (name, points), (marker, line) in zip(
        curves.items(), itertools.cycle(zip("os^D", ["-", "--", ":", "-."], strict=True))
    ):
        axes.plot(*zip(*sorted(points), strict=True), color="black", marker=marker, linestyle=line, label=name)
    axes.set_yscale("symlog", linthresh=10, linscale=2)
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set(title="Eviction", xlabel="times less cache", ylabel="rise in perplexity")
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
