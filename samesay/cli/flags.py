"""The flags that commands share. They are the library's argument names, with hyphens."""

import argparse
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from samesay import json_text
from samesay.cli import terminal
from samesay.cli.processes import MeshShape
from samesay.errors import InputError
from samesay.lab import pictures
from samesay.model.text.call_formats import FORMAT_NAMES
from samesay.serving.config import EngineConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Help texts that several commands have.
MODEL_HELP = "a hub name, a folder, a GGUF file or a gs:// URL"
REVISION_HELP = "a branch, tag or commit on the hub"
DTYPE_HELP = "float32, bfloat16 or float16 (default: the checkpoint's)"
ADAPTER_HELP = "a LoRA adapter in PEFT's format: a folder, a gs:// URL or a hub name"
OUT_HELP = "a folder or a gs:// URL that does not exist yet, or is empty"
REPLIES_HELP = "print each reply, with its record, as a line of JSON"


def token_ids(text: str) -> list[int]:
    return [int(word) for word in text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()]


def biases(text: str) -> list[tuple[int, float]]:
    return [(int(token), float(bias)) for token, bias in (pair.split("=") for pair in text.split(","))]


def text_or_file(text: str) -> str:
    return terminal.read_text(text[1:]) if text.startswith("@") else text


def json_list(text: str) -> Any:
    listed = json_text.loads(text_or_file(text), f"it must be a JSON list, or @FILE, but {text!r:.80}")
    if not isinstance(listed, list):
        raise InputError(f"it must be a JSON list, or @FILE, but is {text:.80}")
    return listed


def _explained(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wraps a flag's reader so that argparse shows an InputError's message, and not words of its own."""

    def explained(text: str) -> Any:
        try:
            return read(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return explained


_SAMPLING: dict[str, dict[str, Any]] = {
    "temperature": {"type": float, "help": "0 is greedy (default: 1)"},
    "top_k": {"type": int, "help": "keep the k most likely tokens"},
    "top_p": {"type": float, "help": "keep the most likely tokens, up to this total probability"},
    "min_p": {"type": float, "help": "keep tokens at least this fraction as likely as the best"},
    "mirostat_tau": {"type": float, "help": "hold the mean surprise at this many bits, with Mirostat 2"},
    "mirostat_eta": {"type": float, "help": "how fast Mirostat adapts (default: 0.1)"},
    "typical_p": {"type": float, "help": "keep the most typical tokens, up to this total probability"},
    "logit_bias": {"action": "extend", "type": biases, "metavar": "ID=BIAS", "help": "as in 13=2.5,198=-inf"},
    "repetition_penalty": {"type": float, "help": "above 1 discourages tokens that are in the prompt or reply"},
    "frequency_penalty": {"type": float, "help": "taken off a token's logit for each time it is in the reply"},
    "presence_penalty": {"type": float, "help": "taken off it once, if it is in the reply"},
    "beams": {"type": int, "help": "search with this many beams instead of sampling"},
    "length_penalty": {"type": float, "help": "higher favours longer beams (default: 1)"},
    "seed": {"type": int},
    "n": {"type": int, "help": "how many samples to draw"},
    "first_sample": {"type": int, "help": "the number of the first sample"},
    "max_tokens": {"type": int, "help": "the most tokens in a reply (default: 256)"},
    "min_tokens": {"type": int, "help": "the fewest tokens in a reply"},
    "stop": {"action": "append", "metavar": "TEXT", "help": "end the reply at this text; may be repeated"},
    "stop_tokens": {"action": "extend", "type": token_ids, "metavar": "IDS", "help": "end it at these ids, as in 2,13"},
    "ignore_eos": {"action": "store_true", "help": "go on past the model's end tokens"},
    "top_logprobs": {"type": int, "help": "report this many alternatives at each token"},
    "json_schema": {"type": _explained(text_or_file), "metavar": "JSON", "help": "the answer fits this; or @FILE"},
    "regex": {"help": "the whole answer matches this"},
    "choices": {
        "type": _explained(json_list),
        "metavar": "JSON",
        "help": 'the answer is one of these, as in ["a", "b"]',
    },
    "grammar": {"type": _explained(text_or_file), "metavar": "LARK", "help": "the answer fits this grammar; or @FILE"},
    "leading_space": {
        "action": argparse.BooleanOptionalAction,
        "help": "a constrained answer may start with a space, which is left out (default: as the tokenizer has it)",
    },
    "tools": {"type": _explained(json_list), "metavar": "JSON", "help": "a list of tools to offer; or @FILE"},
    "tool_choice": {"help": "auto, none, required, or the name of the one to call (default: auto)"},
    "tool_format": {"help": f"{', '.join(FORMAT_NAMES)} (default: as the chat template has it)"},
    "thinking_budget": {"type": int, "help": "close the reasoning after this many tokens"},
    "thinking_markers": {
        "nargs": 2,
        "metavar": ("OPEN", "CLOSE"),
        "help": "around the reasoning (default: the model's)",
    },
    "kv_budget": {"type": int, "help": "keep at most this many tokens in the cache, evicting the least attended"},
    "truncate": {"action": "store_true", "help": "drop a long chat's oldest turns, or a long prompt's oldest tokens"},
    "adapter": {"help": ADAPTER_HELP},
    "steer": {
        "type": _explained(json_list),
        "metavar": "JSON",
        "help": 'steering vectors, as in [{"layer": 9, "vector": [...]}]; or @FILE',
    },
    "cache_salt": {"help": "share cached prefixes only with requests that have the same salt"},
    "continue_final_message": {"action": "store_true", "help": "go on with the assistant's message that ends the chat"},
    "template_args": {
        "type": _explained(text_or_file),
        "metavar": "JSON",
        "help": 'for the chat template, as in {"enable_thinking": false}; or @FILE',
    },
    "allow_control_tokens": {"action": "store_true", "help": "a control token's name in a chat becomes that token"},
}


def add_model(parser: argparse.ArgumentParser, default: str = DEFAULT_MODEL, *, formats: bool = True) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", help=f"{MODEL_HELP} (default: {default})")
    group.add_argument("--revision", help=REVISION_HELP)
    group.add_argument("--dtype", help=DTYPE_HELP)
    if formats:
        group.add_argument("--quant", help="int8, int4 or nf4 quantises the weights as they load")
        group.add_argument(
            "--kv-quant", help="int8 halves the cache, int4 makes it 3.8 times smaller, and int3 4.9 times"
        )
        group.add_argument(
            "--mesh",
            type=MeshShape.read,
            metavar="DEVICES",
            help="shard the model over this many devices; 2x4 runs two copies on four each",
        )
        group.add_argument(
            "--invariant",
            action=argparse.BooleanOptionalAction,
            help="--no-invariant gives up the promise, and lets an accelerator use XLA's own matmul",
        )


def add_limits(parser: argparse.ArgumentParser, pool: str = "a quarter of a chip's free memory, or 512 MiB") -> None:
    group = parser.add_argument_group("engine")
    group.add_argument("--page-size", type=int, help=f"tokens in a page (default: {EngineConfig.page_size})")
    group.add_argument("--num-pages", type=int, help=f"pages in the pool (default: {pool})")
    group.add_argument(
        "--memory-share", type=float, metavar="SHARE", help="or give the pool this share of free memory, as in 0.5"
    )
    group.add_argument("--max-batch", type=int, help=f"sequences at once (default: {EngineConfig.max_batch})")
    group.add_argument(
        "--max-step-tokens", type=int, help=f"tokens in a step (default: {EngineConfig.max_step_tokens})"
    )
    group.add_argument("--max-context", type=int, help="tokens in a prompt and its reply (default: the model's limit)")
    group.add_argument("--prefix-cache", action=argparse.BooleanOptionalAction, help="reuse earlier requests' pages")


def add_draft(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculation, which changes only the time taken")
    group.add_argument("--draft", help="ngram, mtp, an EAGLE-3 head, or a smaller model with the same tokenizer")
    group.add_argument("--draft-quant", help="as --quant, for the draft model (default: the model's)")
    group.add_argument("--draft-tokens", type=int, help="how many to guess in a step (default: it adapts)")
    group.add_argument("--draft-vocabulary", type=int, help="guess only the first so many token ids")


def add_adapters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--load-adapter",
        action="append",
        metavar="[NAME=]SOURCE",
        help="a LoRA adapter for requests to choose by name, from a folder, a bucket or the hub; may be repeated",
    )


def add_sampling(
    parser: argparse.ArgumentParser, without: Collection[str] = (), seed: str = "a new one, which is shown"
) -> None:
    group = parser.add_argument_group("sampling")
    for name, keywords in _SAMPLING.items():
        if name == "seed":
            keywords = keywords | {"help": f"default: {seed}"}
        if name not in without:
            group.add_argument(flag_of(name), default=None, **keywords)


def add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", metavar="FILE", help="save a picture, as .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print each result as a line of JSON")


def check_report(options: argparse.Namespace) -> None:
    if options.plot is not None:
        pictures.check_path(options.plot)


def given(options: argparse.Namespace, settings: Any) -> dict[str, Any]:
    """The fields of `settings` that the user set."""
    values = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(settings)}
    return {name: value for name, value in values.items() if value is not None}


def flag_of(name: str) -> str:
    """The flag for an argument's name, as in --top-k for top_k."""
    return f"--{name.replace('_', '-')}"


def model_name(options: argparse.Namespace) -> str:
    return DEFAULT_MODEL if options.model is None else options.model
