"""What an engine gives back."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

TopLogprobs = dict[int, float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call whose `arguments` fit the tool's schema. Its `id` is the same each time that the reply is drawn."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reply:
    """One sample for one prompt.

    Attributes:
        text: The answer: what the reply adds to the prompt, without reasoning, calls, an end token or a stop string.
        reasoning: What came between the thinking markers.
        reasoning_tokens: How many of the tokens that is.
        tool_calls: Those that are whole.
        tokens: Every token drawn, an end token too.
        logprobs: The model's own logprob of each, as `Engine.score` gives it.
        sampling_logprobs: Each one's logprob after temperature and filters.
        top_logprobs: For each position, the model's most likely tokens and their logprobs, most likely first.
            Empty unless `Sampling.top_logprobs` is set.
        prompt_tokens: The prompt as the model saw it.
        sample: The sample number.
        finish_reason: "stop", "length", "cancelled", "error", or a guard's "refused" or "filtered". More may come.
        error: The cause, if the reason is "error" or a guard's.
        score: What the request's guard scored the reply, if anything.
        record: What the reply is a function of, ready for `json.dumps` and `Engine.replay`.
    """

    text: str
    reasoning: str
    reasoning_tokens: int
    tool_calls: list[ToolCall]
    tokens: list[int]
    logprobs: list[float]
    sampling_logprobs: list[float]
    top_logprobs: list[TopLogprobs]
    prompt_tokens: list[int]
    sample: int
    finish_reason: str
    error: str | None
    score: float | None = None
    record: dict[str, Any]

    def __repr__(self) -> str:
        names = "text", "reasoning", "tool_calls", "finish_reason", "error", "score", "sample"
        shown = {name: repr(value) for name in names if (value := getattr(self, name)) or name == "text"}
        parts = [f"{name}={x if len(x) <= 240 else f'{x[:200]} ... {x[-35:]}'}" for name, x in shown.items()]
        return f"Reply({', '.join(parts)}, {len(self.tokens)} tokens after {len(self.prompt_tokens)})"

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's turn, to add to the chat."""
        calls = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
            for x in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk:
    """The next part of one sample. Joined, a sample's chunks equal its reply, which comes on the last of them.

    `text` can lag behind `tokens`: half a character, or the start of a stop string or marker, is held back.
    """

    text: str
    reasoning: str
    reasoning_tokens: int
    tokens: list[int]
    logprobs: list[float]
    sampling_logprobs: list[float]
    top_logprobs: list[TopLogprobs]
    sample: int
    reply: Reply | None

    @property
    def finish_reason(self) -> str | None:
        return None if self.reply is None else self.reply.finish_reason


@dataclasses.dataclass(frozen=True, kw_only=True)
class Likelihood:
    """How likely a continuation is after its context.

    Attributes:
        tokens: The continuation as the model saw it.
        logprobs: Each one's logprob, as `Engine.score` gives it; NaN where the logits were not finite.
        is_greedy: Whether greedy decoding would have drawn every one of them.
    """

    tokens: list[int]
    logprobs: list[float]
    is_greedy: bool

    @property
    def total(self) -> float:
        """The logprob of the whole continuation: the exact sum of `logprobs`, rounded once."""
        return math.fsum(self.logprobs)

    def __repr__(self) -> str:
        return f"Likelihood(total={self.total!r}, is_greedy={self.is_greedy}, {len(self.tokens)} tokens)"


def joined(chunks: Sequence[Chunk], sample: int) -> Chunk:
    """Joins chunks that follow one another into one."""
    return Chunk(
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        reasoning_tokens=sum(chunk.reasoning_tokens for chunk in chunks),
        tokens=[x for chunk in chunks for x in chunk.tokens],
        logprobs=[x for chunk in chunks for x in chunk.logprobs],
        sampling_logprobs=[x for chunk in chunks for x in chunk.sampling_logprobs],
        top_logprobs=[x for chunk in chunks for x in chunk.top_logprobs],
        sample=sample,
        reply=chunks[-1].reply if chunks else None,
    )
