"""Say whether a model loads, and the memory that it needs, without downloading its weights."""

import argparse
import dataclasses
import json

from samesay.cli import flags, terminal
from samesay.lab.needs import Needs, needs
from samesay.memory import spelled
from samesay.model.causal import KV_QUANTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=flags.MODEL_HELP)
    parser.add_argument("--revision", help=flags.REVISION_HELP)
    parser.add_argument("--dtype", help=flags.DTYPE_HELP)
    parser.add_argument("--max-context", type=int, help="the longest context to give figures for")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def run(options: argparse.Namespace) -> int:
    found = needs(options.model, revision=options.revision, dtype=options.dtype, max_context=options.max_context)
    if options.json:
        fields = dataclasses.asdict(found) | {"cache": [size._asdict() for size in found.cache]}
        print(json.dumps({"loads": found.obstacle is None, **fields}))
    else:
        terminal.show(f"{found.model} {f'does not load: {found.obstacle}' if found.obstacle else 'loads.'}")
        if found.weights:
            terminal.show("\n" + "\n".join(f"{name:14}{text}" for name, text in _facts(found).items()) + "\n")
            terminal.print_table(rows := _sizes(found), "<" + ">" * (len(rows[0]) - 1))
            if any(cell.endswith("*") for row in rows for cell in row):
                terminal.show("* More than is free.")
    return 1 if found.obstacle else 0


def _facts(found: Needs) -> dict[str, str]:
    recipe, longer = found.recipe, found.longest_context != found.context
    stored = found.dtype
    if recipe is not None:
        kind = " ".join(filter(None, (recipe.get("layout") or recipe["format"], recipe.get("type"))))
        stored = f"{kind}, {'with' if recipe['format'] else 'mostly or wholly widened to'} {found.dtype}"
    tools = f"tool calls as {found.tool_format}" if found.tool_format else "tool calls need --tool-format"
    return {
        "architecture": f"{found.architecture}, {found.layers} layers, {found.parameters:,} parameters",
        "context": f"{found.context:,} tokens" + f", or up to {found.longest_context:,} with --max-context" * longer,
        "weights": f"{stored}" + (f"; {spelled(found.download)} of files" if found.download else ""),
        "chat": f"has a template; {tools}" if found.chat_template else "no template: use --raw",
        "this machine": f"{found.kernels} kernels"
        + ("" if found.free_memory is None else f"; {spelled(found.free_memory)} free"),
    }


def _sizes(found: Needs) -> list[list[str]]:
    """The weights alone, and with the cache of one sequence of each length."""

    def cell(size: int) -> str:
        return spelled(size) + ("*" if found.free_memory is not None and size > found.free_memory else " ")

    rows = [["memory", "weights ", *(f"with {size.context:,} tokens " for size in found.cache)]]
    for form, weights in found.weights.items():
        label = "as stored" if form == "stored" else f"--quant {form}"
        rows.append([label, cell(weights), *(cell(weights + size.plain) for size in found.cache)])
    for kv_quant in KV_QUANTS:
        pairs = ((size.plain, getattr(size, kv_quant)) for size in found.cache)
        saved = (
            "refused " if own is None else f"{spelled(plain - own)} " if own < plain else "nothing "
            for plain, own in pairs
        )
        rows.append([f"--kv-quant {kv_quant} saves", "", *saved])
    return rows
