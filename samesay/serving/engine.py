"""The library's entry points: `load`, and the `Engine` that it returns."""

import dataclasses
import functools
import logging
import os
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from samesay.compilation import keep_compilations
from samesay.decode.guard import Guard
from samesay.decode.processors import Processor
from samesay.decode.sampling import Sampling, takes_a_sampling
from samesay.decode.steering import Steer
from samesay.errors import EngineError, InputError, ReplayError
from samesay.model import Adapter, CausalLM, Pretrained, Tokenizer
from samesay.model.checkpoints import loading
from samesay.model.layers.pages import check_page_size
from samesay.serving.adapter_folders import AdapterFolders
from samesay.serving.config import EngineConfig
from samesay.serving.core import Call, Core
from samesay.serving.execution.stats import Stats
from samesay.serving.inputs.pairs import Continuation, check_pairs
from samesay.serving.inputs.processor import Request
from samesay.serving.inputs.prompts import Prompt, as_prompts, check_each, with_settings
from samesay.serving.inputs.suggested import Suggested
from samesay.serving.outputs import setups
from samesay.serving.outputs.handle import Handle
from samesay.serving.outputs.outlet import Outlet
from samesay.serving.outputs.records import Record, callbacks
from samesay.serving.outputs.replies import Chunk, Likelihood, Reply
from samesay.serving.speculative.loading import Draft, Drafting

logger = logging.getLogger(__name__)
_UNEXPLAINED = "the arithmetic is the same, so the record was edited or samesay has a fault"
_OTHER_PROCESSOR = "the arithmetic is the same, so a processor or guard has changed or is not pure"
_NOT_INVARIANT = "with invariant=False, they depend on the batch that the reply was in"


@jax.core.eval_context()
def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    quant: str | None = None,
    kv_quant: str | None = None,
    draft: str | os.PathLike[str] | Pretrained | None = None,
    draft_quant: str | None = None,
    draft_tokens: int | None = None,
    draft_vocabulary: int | None = None,
    mesh: Mesh | None = None,
    invariant: bool = True,
    page_size: int = EngineConfig.page_size,
    num_pages: int | None = None,
    memory_share: float | None = None,
    max_batch: int = EngineConfig.max_batch,
    max_step_tokens: int = EngineConfig.max_step_tokens,
    max_context: int | None = None,
    prefix_cache: bool = True,
) -> "Engine":
    """Loads a checkpoint and starts an engine on it.

    Args:
        model: A name on the Hugging Face hub, a folder, or a gs:// URL.
        revision: A branch, tag or commit on the hub.
        dtype: "float32", "bfloat16" or "float16", for the weights and the cache. By default, the checkpoint's.
        quant: "int8", "int4" or "nf4" quantises the weights as they load.
        kv_quant: "int8", "int4" or "int3" stores the cache in about a half, a quarter or a fifth of bfloat16's room.
        draft: Speculative decoding, which changes only the time taken: "ngram", a model with the same tokenizer, an
            EAGLE-3 head, or "mtp" for the checkpoint's own multi-token head.
        draft_quant: As `quant`, for the draft model. By default, the model's.
        draft_tokens: How many tokens to guess in a step. By default it adapts to acceptance and load, down to none.
        draft_vocabulary: Lets the draft model guess only the first so many token ids, and the special ones.
        mesh: Shards the model over its axis "model", and spreads requests over any "data". It may span processes.
        invariant: False gives up batch invariance, so an accelerator may use XLA's matmul, and a mesh an all-reduce.
        page_size: Tokens in a page of the cache.
        num_pages: Pages in the pool. By default a quarter of an accelerator's free memory, and 512 MiB on a CPU; or
            more if one sequence of `max_context` needs it.
        memory_share: Sizes the pool instead as this share, up to 1, of the memory that the weights leave free.
        max_batch: The most sequences that run at once.
        max_step_tokens: The most tokens in a step. Longer prompts are computed in chunks.
        max_context: The most tokens in a prompt and its reply. By default, the model's limit. A model with longrope
            gets its long angles only if this is above the context that it was first trained on.
        prefix_cache: Whether a request may reuse the pages of earlier ones.
    """
    config = EngineConfig(
        page_size, num_pages, max_batch, max_step_tokens, max_context, prefix_cache, draft_tokens, memory_share
    )
    drafting = Drafting(draft, draft_quant, draft_tokens, draft_vocabulary)
    check_page_size(config.page_size, kv_quant)
    keep_compilations()
    pretrained = loading.open_model(
        model,
        revision=revision,
        dtype=dtype,
        quant=quant,
        mesh=mesh,
        invariant=invariant,
        max_context=config.max_context,
        kv_quant=kv_quant,
    )
    return Engine(pretrained, config, kv_quant, drafting.load(pretrained, model, revision))


class Engine:
    """Runs requests in shared batches, on a thread of its own. Make one with `samesay.load`; any thread may call it.

    A prompt is raw text, a list of chat messages or a list of token ids.
    """

    def __init__(
        self,
        pretrained: Pretrained,
        config: EngineConfig,
        kv_quant: str | None = None,
        draft: Draft | None = None,
        adapters: Mapping[str, Adapter] | None = None,
    ) -> None:
        self._core = Core(pretrained, config, kv_quant, draft, adapters=adapters)
        self._inputs, self._executor = self._core.inputs, self._core.executor
        self._folders = AdapterFolders(self._core)

    def __repr__(self) -> str:
        if self._executor.refusal:
            return f"Engine({self._executor.refusal})"
        sizes = (f"{name}={getattr(self._inputs.config, name)}" for name in ("num_pages", "max_batch", "max_context"))
        return f"Engine({self._core.weights.pretrained!r}, {', '.join(sizes)})"

    @property
    def tokenizer(self) -> Tokenizer:
        return self._inputs.tokenizer

    @functools.cached_property
    def suggested(self) -> Suggested:
        """The settings in the checkpoint's generation_config.json, which apply only through `suggested.sampling()`."""
        return Suggested.of(self._core.weights.pretrained)

    @takes_a_sampling
    def generate(
        self, prompts: Iterable[Prompt] | Prompt, sampling: Sampling | Sequence[Sampling] | None = None
    ) -> list[Reply]:
        """The replies, in order of prompt and then of sample. `sampling` is one for all, or one for each prompt."""
        request = functools.partial(self._inputs.request, frozen={})
        return self._complete(self._generation(check_each(request, *with_settings(prompts, sampling)), streamed=False))

    @takes_a_sampling
    def stream(self, prompt: Prompt, sampling: Sampling | None = None) -> Generator[Chunk, None, None]:
        """The reply in chunks, as it is drawn. Leaving the loop early cancels the request."""
        request = self._inputs.request(prompt, sampling)
        # An unknown adapter is refused here, and not when the first chunk is asked for.
        self._folders.weights_for([adapter := request.sampling.adapter]).fingerprint_of(adapter)
        return self._stream(request)

    @takes_a_sampling
    def submit(self, prompt: Prompt, sampling: Sampling | None = None) -> Handle:
        """Starts a request, and returns at once."""
        core, call = self._core, self._generation([self._inputs.request(prompt, sampling)], streamed=True)
        core.start(call)
        return Handle(call.results[0], lambda: core.cancel(call))  # which also keeps the engine alive

    def score(
        self,
        prompts: Iterable[Prompt] | Prompt,
        *,
        kv_budget: int | None = None,
        adapter: str | None = None,
        steer: Sequence[Steer] = (),
    ) -> list[list[float]]:
        """For each prompt, the logprob of every token after the first; NaN where the logits were not finite.

        A chat that ends with the assistant's message is scored as written. Any other runs up to where a reply begins.
        To get the logprobs of a reply that had a `kv_budget`, an `adapter` or `steer`, give the same.
        """
        kv_budget, adapter, steer = self._scoring_settings(kv_budget, adapter, steer)
        weights = self._folders.weights_for([adapter])
        checked = check_each(lambda prompt: self._inputs.tokens_to_score(prompt, kv_budget), as_prompts(prompts))
        with self._core.running(call := self._core.scoring(checked, kv_budget, adapter, weights=weights, steer=steer)):
            return [answer.wait() for answer in call.results]

    def loglikelihood(
        self,
        pairs: Iterable[tuple[Prompt, Continuation]],
        *,
        kv_budget: int | None = None,
        adapter: str | None = None,
        steer: Sequence[Steer] = (),
    ) -> list[Likelihood]:
        """For each (context, continuation), the logprobs that `score` gives the continuation's tokens.

        A context is any prompt, and is computed once however many pairs have it. A continuation is text or token ids.
        Two texts are tokenised as one, and a token that spans their seam belongs to the continuation. After a chat,
        the continuation begins the assistant's reply, or goes on with the assistant's message if that is the last.
        """
        kv_budget, adapter, steer = self._scoring_settings(kv_budget, adapter, steer)
        weights = self._folders.weights_for([adapter])
        checked = check_pairs(self._inputs, pairs, kv_budget)
        with self._core.running(call := self._core.likelihoods(checked, kv_budget, adapter, weights, steer)):
            return [answer.wait() for answer in call.results]

    def replay(
        self, record: Mapping[str, Any] | str, *, processors: Sequence[Processor] = (), guard: Guard | None = None
    ) -> Reply:
        """The reply that a record describes, or a ReplayError that names what differs.

        A record holds only the names of any `processors` and `guard`, so they must be given again.
        """
        past, weights = Record.from_json(record), self._core.weights
        names = {fingerprint: name for name, fingerprint in weights.adapters.items()}
        if (wanted := past.origin.model.get("adapter")) is not None and str(wanted) not in names:
            raise ReplayError(f"the record needs the adapter whose fingerprint is {wanted}; load it first")
        origin = weights.origin_with(adapter := names.get(str(wanted)))
        if changed := origin.other_model(past.origin.model):
            raise ReplayError(f"the record is of another model: {changed}")
        sampling = dataclasses.replace(past.request.sampling, processors=processors, guard=guard, adapter=adapter)
        sampling = origin.ending_as(past.origin.model, sampling)
        given, given_guard = callbacks(sampling)
        if given_guard != past.guard:
            raise ReplayError(f"the record needs the guard {past.guard}, but was given {given_guard}")
        if given != past.processors:
            raise ReplayError(f"the record needs the processors {list(past.processors)}, but was given {list(given)}")
        request = self._inputs.request(past.request.tokens, sampling)
        if request.sampling.max_tokens != sampling.max_tokens:
            needed = len(request.tokens) + past.request.sampling.max_tokens
            raise ReplayError(
                f"the record needs a max_context of {needed}, and it is {self._inputs.config.max_context} here"
            )
        # On this very version of the weights, since an adapter's folder may have changed since it was read.
        request = dataclasses.replace(request, dropped=past.request.dropped, chat=past.request.chat)
        [reply] = self._complete(self._core.generation([request], weights=weights))
        if reply.record["outcome"] is None:
            raise EngineError(f"the replay did not finish: {reply.error or 'the engine was closed'}")
        _check_bits(past, reply.record)
        return reply

    def update_weights(self, params: CausalLM) -> None:
        """Swaps in a copy of these weights, in the engine's own number formats. Nothing is compiled again.

        Requests that have already come finish on the old weights, and this waits for them. If it raises, the old
        weights stay. `params` is a model of the same shape: one from `samesay.model.load`, or an optimiser's update.
        """
        self._executor.install(self._core.change(lambda weights: weights.with_weights(params))).wait()

    def load_adapter(self, name: str, adapter: Adapter | str | os.PathLike[str]) -> None:
        """Lets requests choose a copy of this LoRA adapter by `name`, in place of any that had that name.

        It may be a hub name, or a folder or gs:// URL in PEFT's format. Requests that have come are not affected.
        """
        opened = Adapter.load(adapter) if isinstance(adapter, str | os.PathLike) else adapter
        if not isinstance(opened, Adapter):
            raise InputError(
                f"the adapter must be a samesay.model.Adapter, a folder or a hub name, not {adapter!r:.80}"
            )
        self._folders.set(name, opened)

    def unload_adapter(self, name: str) -> None:
        """Removes the adapter of this name. Requests that have come are not affected."""
        self._folders.set(name, None)

    def stats(self) -> Stats:
        """The engine's state and counts between two steps, after everything that this thread has already asked for."""
        return self._executor.stats().wait()

    def warm_up(self) -> None:
        """Compiles now what requests would otherwise wait for. It waits for those under way, and forgets prefixes."""
        self._inputs.compiler.prepare()
        self._executor.install(self._core.weights).wait()
        self._executor.warm_up().wait()

    def release_cache(self) -> None:
        """Waits for the requests under way, and frees the pool's memory. The next request allocates it again."""
        self._executor.release_cache().wait()

    def close(self) -> None:
        """Cancels what is running, and frees the pool and the weights."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _scoring_settings(
        self, kv_budget: int | None, adapter: str | None, steer: Sequence[Steer]
    ) -> tuple[int | None, str | None, Sequence[Steer]]:
        """The settings of a call that scores, checked as a request's are."""
        self._inputs.check_settings(sampling := Sampling(kv_budget=kv_budget, adapter=adapter, steer=steer))
        return sampling.kv_budget, sampling.adapter, sampling.steer

    def _generation(self, requests: list[Request], *, streamed: bool) -> Call[Outlet]:
        weights = self._folders.weights_for(request.sampling.adapter for request in requests)
        return self._core.generation(requests, streamed=streamed, weights=weights)

    def _complete(self, call: Call[Outlet]) -> list[Reply]:
        with self._core.running(call):
            return [reply for outlet in call.results for reply in outlet.replies.wait()]

    def _stream(self, request: Request) -> Generator[Chunk, None, None]:
        with self._core.running(call := self._generation([request], streamed=True)):
            yield from iter(call.results[0].chunks.get, None)


def _check_bits(past: Record, again: Mapping[str, Any]) -> None:
    """Raises if a replay, whose record is `again`, gave other bits. Otherwise it reports how the set-ups differ."""
    then, now = past.origin.setup, again["setup"]
    changed = setups.differences(setups.deciding(then), setups.deciding(now))
    if noted := setups.differences(*setups.noted(then, now)):
        logger.info("Replaying on another set-up: %s", noted)
    if past.outcome is None:
        unchecked = "the recorded reply did not finish, so there are no bits to check this one against"
        warnings.warn(f"{unchecked}; {changed}" if changed else unchecked, stacklevel=3)
    elif again["outcome"] != past.outcome:
        cause = (
            setups.other_arithmetic(then, now)
            or (_OTHER_PROCESSOR if past.processors or past.guard else None)
            or (_UNEXPLAINED if now.get("invariant", True) else _NOT_INVARIANT)
        )
        raise ReplayError(f"the reply's tokens or logprob bits are not the recorded ones: {cause}")
    elif changed and not setups.is_undefined(then):
        warnings.warn(f"the reply is the recorded one, although {changed}", stacklevel=3)


def core_of(engine: Engine) -> Core:
    """The core behind an engine, for the lab."""
    if not isinstance(engine, Engine):
        raise InputError(f"this needs an Engine, as samesay.load gives, not {engine!r:.80}")
    return engine._core
