"""The check's results as Markdown, to paste into a bug report."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from samesay.lab.chip.cases import DECODE, DTYPE, NOT_INVARIANT, SHAPES, SHARE, Figures, Result
from samesay.lab.wording import visible

_PROMISES = {"promise": "the promise", "xla-promise": "the promise on xla"}
_SUMMARISED = "device", "kernels", *_PROMISES


def markdown(results: Sequence[Result]) -> str:
    tables = [_table(["samesay check --speed", ""], [*_summary(results).items()])]
    if found := ratios(results):
        tables.append(_table(["decoding one stream", "ratio"], [*found.items()]))
    passed = [result for result in results if result.status == "ok" and result.section not in _SUMMARISED]
    for columns in dict.fromkeys(tuple(result.figures) for result in passed):
        rows = [[_title(x), *x.figures.values()] for x in passed if tuple(x.figures) == columns]
        tables.append(_table(["case", *columns], rows))
    if others := [[_title(x), x.status, _details(x.figures)] for x in results if x.status != "ok"]:
        tables.append(_table(["case", "result", "why"], others))
    return "\n\n".join(tables)


def line(result: Result) -> str:
    return visible(f"{result.status:8}{_title(result)}: {_details(result.figures)}")


def ratios(results: Sequence[Result]) -> dict[str, float]:
    """The headline figures, for each shape. One that needs a case that did not pass is left out."""
    passed = {(result.section, result.name): result.figures for result in results if result.status == "ok"}
    found = {}
    for shape in SHAPES:
        rates = {
            (section, name.removeprefix(f"{shape} ")): figures[DECODE]
            for (section, name), figures in passed.items()
            if name.startswith(f"{shape} ") and DECODE in figures
        }
        if share := passed.get(("engine", f"{shape} {DTYPE}"), {}).get(SHARE):
            found[f"{shape} {DTYPE}, over copy bandwidth"] = share
        ours, xla = ("engine", DTYPE), ("xla-engine", DTYPE)
        pairs = {f"{quant}, over {DTYPE}": (("engine", quant), ours) for quant in ("int8", "int4")}
        pairs |= {f"{x} on xla, over our kernels": (("xla-engine", x), ("engine", x)) for x in (DTYPE, "int8", "int4")}
        pairs["with the promise, over without"] = ours, ("engine", NOT_INVARIANT)
        pairs["with the promise, over without, on xla"] = xla, ("xla-engine", NOT_INVARIANT)
        pairs["ours, over transformers"] = ours, ("transformers", DTYPE)
        found |= {f"{shape} {name}": rates[a] / rates[b] for name, (a, b) in pairs.items() if {a, b} <= rates.keys()}
    return found


def _summary(results: Sequence[Result]) -> Figures:
    def of(*sections: str) -> list[Result]:
        return [result for result in results if result.section in sections]

    summary = {name: value for x in of("device") if x.status == "ok" for name, value in x.figures.items()}
    if names := dict.fromkeys(x.figures["kernels"] for x in of("promise", "engine") if "kernels" in x.figures):
        summary["kernels"] = "; ".join(names)
    if probes := [x.status == "ok" for x in of("kernels")]:
        summary["probes of the kernels"] = f"{sum(probes)} of {len(probes)} passed"
    for section, title in _PROMISES.items():
        summary[title] = "; ".join(_verdicts(of(section))) or "not tried"
    return summary


def _verdicts(trials: Sequence[Result]) -> Iterator[str]:
    for trial in trials:
        verdict = "held" if trial.status == "ok" else "BROKEN" if "broken" in trial.figures else "not shown"
        yield f"{verdict} ({trial.name})"


def _title(result: Result) -> str:
    return f"{result.section}: {result.name}"


def _details(figures: Figures) -> str:
    return ", ".join(f"{name}: {_shown(value)}" for name, value in figures.items())


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "; ".join(value) if isinstance(value, list) else "unknown" if value is None else str(value)


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [list(map(_cell, row)) for row in (header, *rows)]
    widths = [max(3, *(len(cell) for cell in column if len(cell) <= 60)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _cell(value: Any) -> str:
    """A value as the text of a table's cell, escaped so that it cannot end the cell or be read as markup."""
    return re.sub(r"[\\`*_~\[\]<>&|$]", r"\\\g<0>", visible(" ".join(_shown(value).split())))
