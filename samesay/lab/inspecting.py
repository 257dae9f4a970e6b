"""Why a model said what it said."""

import dataclasses

import numpy as np

from samesay import checks
from samesay.decode.sampling import MAX_TOP_LOGPROBS, Sampling
from samesay.errors import EngineError, InputError
from samesay.lab.lens import Layer, look
from samesay.lab.stages import Moment
from samesay.lab.wording import token_texts
from samesay.serving.engine import Engine, core_of
from samesay.serving.inputs.prompts import Prompt
from samesay.serving.outputs.detokenizer import Detokenizer
from samesay.serving.outputs.replies import Reply


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """The next token's distribution after one setting, and those before it.

    Attributes:
        name: "model" for the model's own, and then the setting's, "constraint" or "greedy".
        kept: How many tokens can still be drawn.
        entropy: The distribution's entropy, in nats.
        probabilities: The probability of each of the inspection's `candidates`.
    """

    name: str
    kept: int
    entropy: float
    probabilities: list[float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inspection:
    """What `inspect` found.

    Attributes:
        prompt: The prompt as the model saw it.
        reply: Its `top_logprobs` has the alternatives at each token.
        pieces: The text that each of its tokens added.
        position: The index of the token in the reply whose draw is taken apart.
        candidates: The tokens most likely there, at the first stage or the last, and the one that was drawn.
        stages: The distribution after each setting, in the order that they apply.
        texts: The text of each token that the other fields name.
        lens: If asked for, what each layer would have said at the position.
    """

    prompt: str
    reply: Reply
    pieces: list[str]
    position: int
    candidates: list[int]
    stages: list[Stage]
    texts: dict[int, str]
    lens: list[Layer] = dataclasses.field(default_factory=list)


def inspect(
    engine: Engine,
    prompt: Prompt,
    sampling: Sampling | None = None,
    *,
    position: int = 0,
    top: int = 8,
    lens: bool = False,
) -> Inspection:
    """Draws a reply with `top` alternatives at each token, and shows what each setting did at one `position`.

    With `lens`, it also looks there through the logit lens, which compiles the model once more.
    """
    core, position = core_of(engine), checks.integer("position", position, 0)
    top = checks.integer("top", top, 1, min(MAX_TOP_LOGPROBS, core.inputs.vocabulary))
    if not isinstance(sampling := sampling or Sampling(), Sampling) or sampling.n != 1:
        raise InputError("inspect needs a samesay.Sampling for one sample; choose it with first_sample, not n")
    if checks.flag("lens", lens) and sampling.kv_budget:
        raise InputError("the logit lens reads the whole sequence, so it cannot be used with kv_budget")
    [reply] = engine.generate([prompt], dataclasses.replace(sampling, top_logprobs=max(top, sampling.top_logprobs)))
    if reply.error and position >= len(reply.tokens):
        raise EngineError(reply.error)
    if position >= len(reply.tokens):
        raise InputError(f"position is {position}, but the reply's run from 0 to {len(reply.tokens) - 1}")
    drawn = dataclasses.replace(sampling, seed=reply.record["sampling"]["seed"])
    request, before = core.inputs.request(prompt, drawn), slice(position)
    stages = Moment(core, request, reply.sample, reply.tokens[before], reply.sampling_logprobs[before]).stages
    first, last = stages["model"], stages[next(reversed(stages))]
    likeliest = (token for x in (first, last) for token in np.argsort(-x, kind="stable")[:top] if x[token] > -np.inf)
    candidates = sorted({*map(int, likeliest), reply.tokens[position]}, key=lambda token: (-first[token], token))
    layers = look(core, sampling, [*request.tokens, *reply.tokens[before]], reply.tokens[position], top) if lens else []
    named = [*reply.top_logprobs, *(layer.top for layer in layers)]
    detokenizer = Detokenizer(engine.tokenizer, reply.prompt_tokens)
    pieces = list(map(detokenizer.push, reply.tokens))
    pieces[-1] += detokenizer.flush()
    return Inspection(
        prompt=engine.tokenizer.decode(reply.prompt_tokens),
        reply=reply,
        pieces=pieces,
        position=position,
        candidates=candidates,
        stages=[_stage(name, logprobs, candidates) for name, logprobs in stages.items()],
        texts=token_texts(core, {*candidates, *reply.tokens, *(x for each in named for x in each)}),
        lens=layers,
    )


def _stage(name: str, logprobs: np.ndarray, candidates: list[int]) -> Stage:
    kept = logprobs[logprobs > -np.inf]
    entropy = abs(float((np.exp(kept) * kept).sum()))
    return Stage(name=name, kept=len(kept), entropy=entropy, probabilities=np.exp(logprobs[candidates]).tolist())
