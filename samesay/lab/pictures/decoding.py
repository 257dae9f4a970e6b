"""Pictures of inspections, probes, accuracies and explanations."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from samesay.lab.explaining import Explanation
from samesay.lab.inspecting import Inspection
from samesay.lab.probing import Probe
from samesay.lab.tasks import Accuracy
from samesay.lab.wording import percent, quoted

_MOST_LABELS = 64
_LENS_TOKENS = 6


def draw_inspection(figure: Any, found: Inspection) -> None:
    reply, rows = found.reply, range(len(found.candidates))
    height = 1.3 + 0.26 * len(rows)
    heights = [height, 3.2, *[1 + 0.2 * len(found.lens)] * bool(found.lens)]
    figure.set_size_inches(max(11, 1.7 * len(found.stages)), sum(heights))
    top, bottom, *last = figure.subfigures(len(heights), 1, height_ratios=heights)
    for part in last:
        _draw_lens(part, found)
    top.suptitle(f"Token {found.position}, after each setting. The one drawn is orange.", x=0.01, ha="left")
    colours = ["C1" if token == reply.tokens[found.position] else "C0" for token in found.candidates]
    all_axes = top.subplots(1, len(found.stages), sharex=True, sharey=True, squeeze=False)[0]
    for axes, stage in zip(all_axes, found.stages, strict=True):
        labels = [percent(x) if x else "" for x in stage.probabilities]
        axes.bar_label(axes.barh(rows, stage.probabilities, color=colours), labels, padding=2, fontsize=8)
        axes.set_title(f"{stage.name}\n{stage.kept} kept, {stage.entropy:.2f} nats", fontsize=9)
        hide_x_axis(axes)
    all_axes[0].set_yticks(rows, [quoted(found.texts[token], 20) for token in found.candidates], fontsize=9)
    all_axes[0].invert_yaxis()

    axes, places = bottom.subplots(), range(len(reply.tokens))
    axes.bar(places, np.exp(reply.logprobs), color=["C1" if at == found.position else "C0" for at in places])
    best = [math.exp(max(top.values())) for top in reply.top_logprobs]
    axes.plot(places, best, "_", color="black", label="the likeliest token")
    axes.set(title="The model's probability for each token of the reply", ylim=(0, 1.02))
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98))
    if len(places) <= _MOST_LABELS:
        axes.set_xticks(places, [quoted(found.texts[x], 14)[1:-1] for x in reply.tokens], rotation=90, fontsize=8)


def _draw_lens(figure: Any, found: Inspection) -> None:
    drawn, rows = found.reply.tokens[found.position], [layer.blocks for layer in found.lens]
    shown = [list(layer.top.items())[:_LENS_TOKENS] for layer in found.lens]
    grid, ranks = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    grid.imshow([[chance for _, chance in row] for row in shown], cmap="Blues", vmin=0, vmax=1.6, aspect="auto")
    for row, cells in enumerate(shown):
        for column, (token, chance) in enumerate(cells):
            style = {"color": "C1", "weight": "bold"} if token == drawn else {}
            label = f"{quoted(found.texts[token], 14)} {percent(chance)}"
            grid.text(column, row, label, ha="center", va="center", fontsize=8, **style)
    grid.set(title="The logit lens: the likeliest tokens after each block", xticks=[], ylabel="blocks")
    grid.set_yticks(rows, rows, fontsize=8)
    ranks.semilogx([layer.rank for layer in found.lens], rows, "o-", color="C1", markersize=3)
    ranks.set_title("rank of the one drawn", fontsize=10)
    ranks.xaxis.set_major_formatter("{x:g}")  # the default is a formula, and formulas are off
    ranks.xaxis.set_minor_formatter("")


def draw_probes(figure: Any, probes: Sequence[Probe]) -> None:
    figure.set_size_inches(13, 1.3 + 0.5 * len(probes))
    columns: dict[str, list[tuple[float, str]]] = {
        "distinct replies": [(x.distinct, f"{x.distinct} of {len(x.replies)}") for x in probes],
        "agreement": [(x.agreement, f"{x.agreement:.0%}") for x in probes],
        "repetition": [(x.repetition, f"{x.repetition:.1%}") for x in probes],
        "entropy, nats a token": [(x.entropy, f"{x.entropy:.2f}") for x in probes],
    }
    all_axes = list(figure.subplots(1, len(columns) + 1, sharey=True, width_ratios=[*[1] * len(columns), 2]))
    lengths = all_axes.pop()
    rows, colours = range(len(probes)), [f"C{i % 10}" for i in range(len(probes))]
    for axes, (title, cells) in zip(all_axes, columns.items(), strict=True):
        values, labels = zip(*cells, strict=True)
        axes.bar_label(axes.barh(rows, values, 0.6, color=colours), labels, padding=2, fontsize=8)
        axes.set_title(title, fontsize=10)
        hide_x_axis(axes)
    edges, counts = histograms(probes, 24)
    for row, own in enumerate(counts):
        lengths.bar(
            edges[:-1], -0.8 * own / own.max(), np.diff(edges) * 0.9, row + 0.4, align="edge", color=colours[row]
        )
        lengths.axhline(row + 0.4, color="lightgrey", linewidth=0.5)
    lengths.set_title("lengths, in tokens", fontsize=10)
    all_axes[0].set_yticks(rows, [x.strategy for x in probes], fontsize=9)
    all_axes[0].set_ylim(len(probes) - 0.5, -0.5)


def histograms(probes: Sequence[Probe], most_bins: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The edges of bins of reply length that all the probes share, and each probe's counts in them."""
    longest = max(max(x.lengths) for x in probes)
    width = max(1, -(-longest // most_bins))
    edges = np.arange(0, max(longest, 1) + width, width) + 0.5
    return edges, [np.histogram(list(x.lengths), edges, weights=list(x.lengths.values()))[0] for x in probes]


def draw_accuracies(figure: Any, results: Sequence[Accuracy]) -> None:
    weights = list(dict.fromkeys(x.weights for x in results))
    rows = list(dict.fromkeys((x.style, x.strategy) for x in results))
    figure.set_size_inches(11, 1.5 + len(rows) * (0.2 + 0.12 * len(weights)))
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    step = 0.7 / len(weights)
    for index, name in enumerate(weights):
        own = [x for x in results if x.weights == name]
        places = [rows.index((x.style, x.strategy)) + step * (index - (len(weights) - 1) / 2) for x in own]
        errors = np.array([(x.accuracy - x.interval[0], x.interval[1] - x.accuracy) for x in own]).T
        left.errorbar([x.accuracy for x in own], places, xerr=errors, fmt="o", color=f"C{index}", label=name)
        bars = right.barh(places, [x.reply_tokens / x.questions for x in own], step, color=f"C{index}")
        right.bar_label(bars, fmt="{:.0f}", padding=2, fontsize=8)
    left.set(title=f"Accuracy on {results[0].questions} questions, with 95% intervals", xlim=(-0.02, 1.02))
    left.xaxis.set_major_formatter("{x:.0%}")
    left.set_yticks(range(len(rows)), [", ".join(row) for row in rows], fontsize=9)
    left.invert_yaxis()
    left.grid(axis="x", alpha=0.3)
    right.set_title("Reply tokens for a question")
    hide_x_axis(right)
    figure.legend(frameon=False, loc="outside lower left", ncols=len(weights))


def draw_explanation(figure: Any, found: Explanation) -> None:
    height = 0.9 + 0.32 * max(1, len(found.differences))
    figure.set_size_inches(11, 3.6 + height)
    figure.suptitle(textwrap.fill(found.verdict, 120), x=0.01, ha="left")
    top, bottom = figure.subplots(2, 1, sharex=True, height_ratios=[3, height])
    for side, name, line in zip(found.sides, ("first", "second"), ("o-", "x--"), strict=True):
        drew = "" if side.text is None else f", which drew {quoted(side.text, 20)} there"
        top.plot(np.exp(side.logprobs or []), line, markersize=4, linewidth=1, label=f"the {name}{drew}")
    top.set(title="The model's probability for each token", ylim=(0, 1.02))
    if found.position is not None:
        top.axvline(found.position, color="black", linestyle=":", label="where they part")
        bottom.axvline(found.position, color="black", linestyle=":")
    top.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.02), ncols=3)

    whole, rows = len(found.sides[0].tokens or [0]), range(len(found.differences))
    kept = [0 if x.effect is None else whole if x.position is None else x.position for x in found.differences]
    colours = ["C1" if x.effect == "gives the second" else "C0" for x in found.differences]
    labels = [{None: "not tried", "none": "no effect"}.get(x.effect, x.effect) for x in found.differences]
    bottom.bar_label(bottom.barh(rows, kept, 0.6, color=colours), labels, padding=3, fontsize=9)
    names = [textwrap.shorten(x.detail, 36) if x.kind in ("seed", "settings") else x.kind for x in found.differences]
    bottom.set_yticks(rows, names, fontsize=9)
    bottom.set(title="How much of the first reply is left by each difference alone", xlabel="tokens")
    bottom.set_xlim(-0.5, 1.2 * max(whole, len(found.sides[1].tokens or ())))
    bottom.locator_params(axis="x", integer=True)
    bottom.invert_yaxis()


def hide_x_axis(axes: Any) -> None:
    """Hides the scale of a chart whose bars have labels, and leaves room for those."""
    axes.set_xticks([])
    axes.margins(x=0.4)
    axes.spines["bottom"].set_visible(False)
