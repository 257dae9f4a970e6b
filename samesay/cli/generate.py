"""Reply to one prompt."""

import argparse
from collections.abc import Callable

from samesay.cli import flags, models, prompts, terminal
from samesay.decode.sampling import Sampling
from samesay.errors import EngineError, InputError
from samesay.serving.config import EngineConfig
from samesay.serving.outputs.choosing import best_of, last_match, vote
from samesay.serving.outputs.replies import Reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompts.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help=flags.REPLIES_HELP)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--best", action="store_true", help="of the --n samples, print only the likeliest")
    choice.add_argument("--vote", metavar="REGEX", help="print only one whose last match of this is the most common")
    flags.add_model(parser)
    flags.add_draft(parser)
    flags.add_sampling(parser)
    flags.add_limits(parser)


def run(options: argparse.Namespace) -> int:
    sampling, config = Sampling(**flags.given(options, Sampling)), EngineConfig(**flags.given(options, EngineConfig))
    if sampling.top_logprobs and not options.json:
        raise InputError("--top-logprobs needs --json, which is where they are shown")
    if (choosing := options.best or options.vote is not None) and sampling.n == 1:
        raise InputError("--best and --vote choose among samples, so they need --n")
    prompt, extract = prompts.read(options), None if options.vote is None else last_match(options.vote)
    with models.load_engine(options, config) as engine:
        if sampling.n == 1 and not options.json:
            replies = [terminal.print_stream(engine.stream(prompt, sampling))]
        else:
            replies = engine.generate([prompt], sampling)
            for reply in [_chosen(replies, extract)] if choosing else replies:
                if options.json:
                    terminal.print_json(reply, flags.model_name(options), options.revision)
                else:
                    terminal.show(f"--- sample {reply.sample} ---\n" * (not choosing) + terminal.answer(reply))
    if failed := next((reply for reply in replies if reply.error), None):
        raise EngineError(failed.error)
    if not options.json:
        _remark(replies, sampling)
    return 0


def _chosen(replies: list[Reply], extract: Callable[[str], str | None] | None) -> Reply:
    if extract is None:
        return best_of(replies)
    result = vote(replies, extract)
    if result.reply is None:
        raise EngineError(f"none of the {len(replies)} samples has a match for --vote")
    tally = ", ".join(f"{count} for {answer!r}" for answer, count in result.counts.items())
    terminal.note(f"[{tally}; {result.abstained} with no answer]")
    return result.reply


def _remark(replies: list[Reply], sampling: Sampling) -> None:
    """Notes on stderr what plain text does not show: truncation, the token limit and the seed."""
    record = replies[0].record
    if record["dropped_tokens"]:
        terminal.note(f"[the prompt's {record['dropped_tokens']} oldest tokens were dropped]")
    if any(reply.finish_reason == "length" for reply in replies):
        terminal.note(f"[stopped at the limit of {record['sampling']['max_tokens']} tokens]")
    terminal.note_seed(replies[0], sampling)
