"""Tests the promise, batch invariance, on this hardware: one request, many circumstances, the same bits.

Each case also shows that its circumstance came about. A preemption test that never preempts has shown nothing.
"""

import dataclasses
import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from samesay.decode.sampling import Sampling
from samesay.errors import EngineError, InputError
from samesay.kernels.packed import BITS, BLOCK
from samesay.model import Pretrained
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine, core_of
from samesay.serving.execution.stats import Stats
from samesay.serving.outputs.replies import Reply
from samesay.serving.speculative.loading import Draft
from samesay.serving.speculative.lookup import Lookup

# The prompt and reply cross the edges of pages, of query tiles and of attention's 64-position spans.
_PROMPT_TOKENS, _REPLY_TOKENS, _STRANGERS = 53, 20, 31
_CONTEXT, _LONG_CONTEXT = 128, 600
_CONFIG = EngineConfig(num_pages=192, max_step_tokens=256)
_PACKED = dataclasses.replace(_CONFIG, num_pages=1280)  # which gives the unrounded tokens of 32 sequences room


class Finding(NamedTuple):
    case: str
    same: bool
    happened: bool
    evidence: str

    @property
    def held(self) -> bool:
        return self.same and self.happened


def _acceptance(stats: Stats) -> str:
    return f"{stats.accepted_tokens} of {stats.drafted_tokens} drafts accepted"


def same_bits(a: Reply, b: Reply) -> bool:
    """Whether two replies finished with the same bits. Their records hold hashes, so 0.0 and -0.0 differ."""
    return a == b and a.record["outcome"] is not None


class _Fallible(Lookup):
    """A drafter that knows the reply, and gets every fourth token of it wrong."""

    def __init__(self, reply: Reply) -> None:
        super().__init__()
        tokens = reply.prompt_tokens + reply.tokens
        self._tokens = [token if index % 4 else int(not token) for index, token in enumerate(tokens)]

    def guess(self, tokens: list[int], count: int, others: object = ()) -> list[int]:
        return self._tokens[len(tokens) :][:count]


class Trial:
    """A request, its reply when run alone and cold, and the cases that must give that reply again."""

    def __init__(self, pretrained: Pretrained, seed: int = 0, kv_quant: str | None = None) -> None:
        self._more = BLOCK * (kv_quant in BITS)  # tokens, so that the whole reply reads an int4 or int3 cache's codes
        self.context = _CONTEXT + self._more  # a `max_context` that holds the prompt and the reply
        self._config = dataclasses.replace(_PACKED if self._more else _CONFIG, max_context=self.context)
        if (context := pretrained.model.config.context) < self.context:
            raise InputError(f"the check needs a context of {self.context} tokens, and this model has {context}")
        self._pretrained, self._kv_quant = pretrained, kv_quant
        self._random = random.Random(seed)
        self._prompt = self._tokens(_PROMPT_TOKENS + self._more)
        self._sampling = Sampling(
            temperature=0.9, top_p=0.95, seed=seed, max_tokens=_REPLY_TOKENS, ignore_eos=True, top_logprobs=3
        )
        [self.reply], _ = self._run([self._prompt], [self._sampling])
        if self.reply.error:
            raise EngineError(f"the request failed by itself: {self.reply.error}")

    def findings(self) -> Iterator[Finding]:
        for case in (
            self._batched,
            self._chunked,
            self._long,
            self._cached,
            self._asked_otherwise,
            self._evicting,
            self._drafted,
        ):
            yield from case()

    def _batched(self) -> Iterator[Finding]:
        prompts = [self._prompt, *(self._tokens(self._random.randint(1, 40)) for _ in range(_STRANGERS))]
        settings = [self._sampling, *(self._stranger() for _ in range(_STRANGERS))]
        crowd, stats = self._run(prompts, settings)
        shared = stats.steps < 2 * _REPLY_TOKENS
        yield Finding("among 31 strangers", self._same(crowd[0]), shared, f"32 requests in {stats.steps} steps")

        order = self._random.sample(range(len(prompts)), len(prompts))
        shuffled, _ = self._run([prompts[i] for i in order], [settings[i] for i in order])
        same = all(same_bits(reply, crowd[i]) for reply, i in zip(shuffled, order, strict=True))
        yield Finding("in another order", same, order != sorted(order), "all 32 replies compared")

        (ahead, stats), (plain, _) = (self._run(prompts, settings, overlap=overlap) for overlap in (True, False))
        same = all(map(same_bits, ahead + plain, crowd + crowd))
        yield Finding("planned a step ahead, or not", same, stats.overlaps > 0, f"{stats.overlaps} steps overlapped")

        reply, stats = self._preempted(self._sampling)
        yield Finding("preempted", self._same(reply), stats.preemptions > 0, f"preemptions: {stats.preemptions}")

    def _chunked(self) -> Iterator[Finding]:
        for size in (1, 7, 33):
            [reply], stats = self._run([self._prompt], [self._sampling], max_step_tokens=size)
            chunks = stats.steps - _REPLY_TOKENS + 1
            yield Finding(f"prefill in chunks of {size}", self._same(reply), chunks > 1, f"{chunks} chunks")
        [reply], stats = self._run([self._prompt], [self._sampling], page_size=(size := 32 if self._more else 5))
        pages = stats.cached_pages
        yield Finding(
            f"pages of {size} tokens", self._same(reply), pages > len(self._prompt) // size, f"{pages} pages filled"
        )

    def _long(self) -> Iterator[Finding]:
        """Tries a long prompt: an accelerator cuts keys every 256 positions, and routes large and small steps apart."""
        context = min(_LONG_CONTEXT, self._pretrained.model.config.context)
        prompt = self._tokens(context - _REPLY_TOKENS)
        [reply], _ = self._run([prompt], [self._sampling], max_context=context)
        with self._engine(max_context=context, max_step_tokens=33) as engine:
            scored, steps = engine.score([prompt + reply.tokens])[0][len(prompt) - 1 :], engine.stats().steps
        yield Finding("long, and scored in chunks", scored == reply.logprobs, steps > 3, f"{context} tokens")

    def _cached(self) -> Iterator[Finding]:
        with self._engine() as engine:
            for _ in range(2):  # a recurrent layer keeps a snapshot where the second parts from the first
                engine.generate([self._prompt[: 40 + self._more] + self._tokens(9)], self._stranger())
            before = engine.stats().cached_tokens
            [reply] = engine.generate([self._prompt], self._sampling)
            reused = engine.stats().cached_tokens - before
        yield Finding("on a cached prefix", self._same(reply), reused > 0, f"{reused} tokens reused")

        replies, stats = self._run([self._prompt], [dataclasses.replace(self._sampling, n=4)])
        reused = stats.cached_tokens
        yield Finding("as one of 4 samples", self._same(replies[0]), reused > 0, f"{reused} tokens shared")

    def _asked_otherwise(self) -> Iterator[Finding]:
        """Tries the other ways to get a reply: streaming it, scoring it, and continuing it."""
        expected, half = self.reply, _REPLY_TOKENS // 2
        with self._engine() as engine:
            chunks = list(engine.stream(self._prompt, self._sampling))
            same = (
                "".join(chunk.text for chunk in chunks) == expected.text
                and [token for chunk in chunks for token in chunk.tokens] == expected.tokens
                and [x for chunk in chunks for x in chunk.logprobs] == expected.logprobs
            )
            yield Finding("streamed", same, len(chunks) > 1, f"{len(chunks)} chunks")

            scored = engine.score([self._prompt + expected.tokens])[0][-_REPLY_TOKENS:]
            yield Finding("scored afterwards", scored == expected.logprobs, bool(scored), f"{len(scored)} logprobs")

            rest = dataclasses.replace(self._sampling, max_tokens=_REPLY_TOKENS - half)
            [reply] = engine.generate([self._prompt + expected.tokens[:half]], rest)
            same = (reply.tokens, reply.logprobs) == (expected.tokens[half:], expected.logprobs[half:])
            yield Finding("cut short and continued", same, bool(reply.tokens), f"{half} tokens sent back")

    def _evicting(self) -> Iterator[Finding]:
        """Tries a KV budget. That gives another reply, which must be just as steady."""
        budget, chunk = (72, 15) if self._more else (40, 33)  # so that a hybrid's states have room beside another's
        sampling = dataclasses.replace(self._sampling, kv_budget=budget)
        with self._engine() as engine:
            [alone] = engine.generate([self._prompt], sampling)
            evictions = engine.stats().evictions
            scored = engine.score([self._prompt + alone.tokens], kv_budget=budget)[0][-_REPLY_TOKENS:]
        yield Finding(
            "evicting, and scored afterwards", scored == alone.logprobs, evictions > 0, f"{evictions} evictions"
        )

        reply, stats = self._preempted(sampling, max_step_tokens=chunk)
        evidence = f"preemptions: {stats.preemptions}, evictions: {stats.evictions}"
        yield Finding("evicting, chunked and preempted", same_bits(reply, alone), stats.preemptions > 0, evidence)

    def _drafted(self) -> Iterator[Finding]:
        [reply], stats = self._run([self._prompt], [self._sampling], _Fallible(self.reply), draft_tokens=5)
        happened = 0 < stats.accepted_tokens < stats.drafted_tokens
        yield Finding("with drafts right and wrong", self._same(reply), happened, _acceptance(stats))

        stateful = dataclasses.replace(self._sampling, mirostat_tau=5, frequency_penalty=0.5, repetition_penalty=1.1)
        [alone], _ = self._run([self._prompt], [stateful])
        [reply], stats = self._run([self._prompt], [stateful], self._pretrained, draft_tokens=5)
        happened = stats.accepted_tokens > 0
        yield Finding("self-drafted, with penalties", same_bits(reply, alone), happened, _acceptance(stats))

    def drafted_by(self, draft: Draft, draft_tokens: int | None) -> Iterator[Finding]:
        """Tries the user's drafter, on a prompt that repeats itself so that even a lookup has something to find."""
        prompts = [self._prompt[:9] * 6, self._prompt]
        settings = [
            dataclasses.replace(self._sampling, temperature=0, logit_bias={self._prompt[0]: 1000}),
            self._sampling,
        ]
        expected, _ = self._run(prompts, settings)
        replies, stats = self._run(prompts, settings, draft, draft_tokens=draft_tokens or 4)
        same = all(map(same_bits, replies, expected))
        yield Finding("with your drafter", same, stats.accepted_tokens > 0, _acceptance(stats))

    def _preempted(self, sampling: Sampling, **limits: Any) -> tuple[Reply, Stats]:
        """Runs the request second in its call, until another call takes its place and its pages in mid-reply."""
        with self._engine(max_batch=2, prefix_cache=False, **limits) as engine:
            core, chunks = core_of(engine), itertools.count()
            elder, rival = (
                core.inputs.request(self._tokens(9), dataclasses.replace(self._sampling, max_tokens=count))
                for count in (2 * _REPLY_TOKENS, 2)
            )

            def interrupt() -> None:
                if next(chunks) == _REPLY_TOKENS // 2 + 4:
                    core.start(core.generation([rival]))

            call = core.generation([elder, core.inputs.request(self._prompt, sampling)], streamed=True, wake=interrupt)
            with core.running(call):
                _, [reply] = (outlet.replies.wait() for outlet in call.results)
            return reply, engine.stats()

    def _same(self, reply: Reply) -> bool:
        return same_bits(reply, self.reply)

    def _engine(self, draft: Draft | None = None, **limits: Any) -> Engine:
        return Engine(self._pretrained, dataclasses.replace(self._config, **limits), self._kv_quant, draft)

    def _run(
        self,
        prompts: list[list[int]],
        settings: list[Sampling],
        draft: Draft | None = None,
        **limits: Any,
    ) -> tuple[list[Reply], Stats]:
        with self._engine(draft, **limits) as engine:
            return engine.generate(prompts, settings), engine.stats()

    def _tokens(self, count: int) -> list[int]:
        return [self._random.randrange(self._pretrained.model.config.vocabulary) for _ in range(count)]

    def _stranger(self) -> Sampling:
        choose = self._random.choice
        return Sampling(
            temperature=choose([0, 0.5, 1, 1.5]),
            top_k=choose([0, 5, 40]),
            top_p=choose([1, 0.9]),
            min_p=choose([0, 0.05]),
            seed=self._random.getrandbits(64),
            max_tokens=self._random.randint(1, _REPLY_TOKENS),
        )
