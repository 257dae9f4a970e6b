"""A backend for lm-evaluation-harness. Importing this registers it as "samesay", and running it runs their command."""

import datetime
import hashlib
import inspect
import json
import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from samesay import checks
from samesay.decode.keys import seed_number
from samesay.decode.sampling import Sampling, check_adapter
from samesay.errors import EngineError, InputError
from samesay.model.text.chat import ChatOptions, check_template_args
from samesay.model.text.messages import Message, check_messages
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine, core_of, load

try:
    import lm_eval.models  # noqa: F401 - it lists its own backends only if no other was registered before
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    _lacking = f"{error}; this needs: pip install 'samesay[lm-eval]'"
    if __name__ == "__main__":
        sys.exit(f"samesay: error: {_lacking}")
    raise ModuleNotFoundError(_lacking, name=error.name) from error

logger = logging.getLogger(__name__)

# The texts, which a window of a longer one lacks, and the tokens of the context and of the continuation.
_Tokenised = tuple[tuple[str, str] | None, list[int], list[int]]
_BATCHES_A_CALL = 8  # between two calls the engine drains, the progress bar moves and the harness's cache is written
_LOADING = frozenset(inspect.signature(load).parameters) - {"model", "max_batch", "max_context"}
_RENAMED = {"max_batch": "batch_size", "max_context": "max_length", "model": "pretrained", "peft": "adapter"}


@register_model("samesay")
class SamesayLM(TemplateLM):
    """Answers the harness's requests with an engine, on the tokens that its transformers backend would use.

    Args:
        pretrained: A hub name or a folder, or an engine, which then keeps its own sizes.
        batch_size: The most sequences that run at once. "auto" is `max_batch_size`, or else the engine's default.
        max_batch_size: Bounds a `batch_size` of "auto".
        device: JAX chooses the device. If that is another than this, there is a warning.
        max_length: The most tokens that the model reads at once. By default, its limit.
        max_gen_toks: The most tokens in a reply, where the task does not say.
        add_bos_token: False leaves out the start token that the tokenizer would add.
        adapter: A LoRA adapter's folder or hub name; or with an engine, what `Sampling.adapter` takes.
        seed: For tasks that sample. Each repeat of a request is another sample under it.
        template_args: Variables for the chat template, as in `Sampling`.
        loading: Other arguments of `samesay.load`, such as `dtype` and `quant`.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | Engine,
        *,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool = True,
        adapter: str | None = None,
        seed: int = 0,
        template_args: Mapping[str, Any] | str | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        for name in sorted(loading.keys() - _LOADING):
            own = [*inspect.signature(SamesayLM).parameters][:-1]
            cure = f"use {_RENAMED[name]}" if name in _RENAMED else f"it takes {', '.join([*own, *sorted(_LOADING)])}"
            raise InputError(f"the samesay backend takes no {name!r:.80}; {cure}")
        self.max_gen_toks = checks.integer("max_gen_toks", max_gen_toks, 1)
        self._add_start, self._seed = checks.flag("add_bos_token", add_bos_token), seed_number(seed)
        self._adapter, self._template_args = check_adapter(adapter), check_template_args(template_args)
        self._now = datetime.datetime.now()
        max_length = None if max_length is None else checks.integer("max_length", max_length, 1)
        if isinstance(pretrained, Engine):
            sizes = {"batch_size": batch_size, "max_batch_size": max_batch_size}
            for name in sorted([*loading, *(name for name, size in sizes.items() if size not in (None, "auto"))]):
                raise InputError(f"{name} is for loading a model, and this engine is loaded already")
            self.engine = pretrained
        else:
            self.engine = load(
                pretrained, max_batch=_max_batch(batch_size, max_batch_size), max_context=max_length, **loading
            )
            if self._adapter:
                self.engine.load_adapter(self._adapter, self._adapter)
        config = core_of(self.engine).inputs.config
        self.max_length = checks.integer("max_length", max_length or config.max_context, 1, config.max_context)
        self._at_once = _BATCHES_A_CALL * max(config.capacity, EngineConfig.max_batch)
        chosen = core_of(self.engine).weights.origin.setup["device"]
        if device is not None and (device != "cpu" or chosen != "cpu"):
            logger.warning("device=%s is not used: JAX chooses the device, and this runs on %s", device, chosen)

    @property
    def eot_token_id(self) -> int:
        for token in (self.engine.tokenizer.end_token, *core_of(self.engine).inputs.end_tokens):
            if token is not None:
                return token
        raise InputError("this model has no start or end token, so nothing can stand for an empty context")

    @property
    def prefix_token_id(self) -> int:
        """The token that stands for an empty context."""
        return self.eot_token_id if (start := self.engine.tokenizer.start_token) is None else start

    @property
    def tokenizer_name(self) -> str:
        """The name under which the harness keeps the chats that it has rendered."""
        tokenizer = self.engine.tokenizer
        parts = [tokenizer.chat_fingerprint, self._template_args, tokenizer.shows_date and str(self._now.date())]
        return "samesay-" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    def get_model_info(self) -> dict[str, Any]:
        """All that decides the results beside the task, for the harness to keep with them."""
        return {"samesay": core_of(self.engine).identity}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        add_start = self._add_start if add_special_tokens is None else add_special_tokens
        return self.engine.tokenizer.encoding(string, add_start=add_start).whole()

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise InputError(f"samesay renders a model's default chat template, and not one named {chat_template!r}")
        return self.engine.tokenizer.template.text if chat_template else None

    def apply_chat_template(self, chat_history: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """A chat as text, up to where a reply begins, or else to the end of the assistant's last words."""
        options = ChatOptions(
            self._now,
            reply=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            template_args=json.loads(self._template_args or "{}"),
            markers=self.engine.tokenizer.thinking_markers or (),
        )
        return self.engine.tokenizer.template.render(check_messages(chat_history), options)

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        """Each text's logprob, over windows of `max_length` tokens."""
        windows: list[_Tokenised] = []
        bounds = [0]
        for request in requests:
            found = get_rolling_token_windows(self.tok_encode(*request.args), self.prefix_token_id, self.max_length, 1)
            windows += [(None, context, scored) for context, scored in map(make_disjoint_window, found)]
            bounds.append(len(windows))
        scores = [total for total, _ in self._loglikelihood_tokens(windows, disable_tqdm)]
        totals = [math.fsum(scores[bounds[index] : bounds[index + 1]]) for index in range(len(requests))]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        """Each request's answer, without any reasoning before it."""
        repeats, settings, stops = Counter[int](), [], []
        for request in requests:  # the harness repeats a request by listing the same object again
            sampling, until = self._sampling(request.args[1], repeats[id(request)])
            settings.append(sampling)
            stops.append(until)
            repeats[id(request)] += 1
        prompts = self._fitted(
            [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests],
            [self.max_length - sampling.max_tokens for sampling in settings],
        )
        texts = [""] * len(requests)
        for part in self._parts(prompts, "Generating", disable_tqdm):
            replies = self.engine.generate([prompts[index] for index in part], [settings[index] for index in part])
            for index, reply in zip(part, replies, strict=True):
                if reply.finish_reason not in ("stop", "length"):
                    raise EngineError(f"the reply to request {index} failed: {reply.error or reply.finish_reason}")
                texts[index] = min((reply.text.partition(x)[0] for x in stops[index]), key=len, default=reply.text)
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _loglikelihood_tokens(
        self, requests: Sequence[_Tokenised], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        for index, (texts, _, continuation) in enumerate(requests):
            if not 0 < len(continuation) <= self.max_length:
                raise InputError(
                    f"the continuation {texts and texts[1]!r:.80} of request {index} has {len(continuation)} tokens "
                    f"of its own, and needs from 1 to the max_length of {self.max_length}"
                )
        contexts = self._fitted(
            [context or [self.prefix_token_id] for _, context, _ in requests],
            [self.max_length + 1 - len(continuation) for *_, continuation in requests],
        )
        results = [(math.nan, False)] * len(requests)
        for part in self._parts(contexts, "Scoring", disable_tqdm):
            pairs = [(contexts[index], requests[index][2]) for index in part]
            for index, found in zip(part, self.engine.loglikelihood(pairs, adapter=self._adapter), strict=True):
                if math.isnan(found.total):  # which the harness would take for the best choice
                    raise EngineError(f"the model's logits for request {index} are not finite")
                results[index] = found.total, found.is_greedy
                if texts := requests[index][0]:
                    self.cache_hook.add_partial("loglikelihood", texts, results[index])
        return results

    def _sampling(self, asked: Any, repeat: int) -> tuple[Sampling, list[str]]:
        """A task's generation_kwargs as settings, and its stop strings, at which beam search cannot stop by itself."""
        if not isinstance(asked, Mapping):
            raise InputError(f"a request's generation_kwargs must be a dict, but is {asked!r:.80}")
        given = dict(normalize_gen_kwargs(dict(asked), self.max_gen_toks))
        stop, max_tokens, samples = given.pop("until"), given.pop("max_gen_toks"), given.pop("do_sample")
        if max_tokens >= self.max_length:
            raise InputError(f"max_gen_toks is {max_tokens}, which leaves no room in a max_length of {self.max_length}")
        if (beams := given.pop("num_beams", 1)) != 1:
            given["beams"] = beams
        if "min_new_tokens" in given:
            given["min_tokens"] = given.pop("min_new_tokens")
        stop = [x for x in stop if x]
        own = {"stop": () if "beams" in given else stop, "max_tokens": max_tokens, "adapter": self._adapter, "n": 1}
        own["first_sample"] = repeat if samples else 0
        for name in sorted(own.keys() & given.keys()):
            raise InputError(f"generation_kwargs cannot set {name}, which follows from the task and the backend")
        return Sampling(**{"temperature": float(samples), "seed": self._seed, **given, **own}), stop

    def _fitted(self, contexts: list[list[int]], rooms: list[int]) -> list[list[int]]:
        """The end of each context that fits its room."""
        if cut := sum(len(context) > room for context, room in zip(contexts, rooms, strict=True)):
            logger.warning(
                "%d of %d contexts lose their start, to fit a max_length of %d", cut, len(contexts), self.max_length
            )
        return [context[-room:] for context, room in zip(contexts, rooms, strict=True)]

    def _parts(self, contexts: list[list[int]], doing: str, quiet: bool) -> Iterator[list[int]]:
        """The indices for each call of the engine. Contexts that begin alike are neighbours."""
        order = sorted(range(len(contexts)), key=contexts.__getitem__)
        with tqdm(total=len(order), desc=doing, disable=quiet) as bar:
            for start in range(0, len(order), self._at_once):
                yield (part := order[start : start + self._at_once])
                bar.update(len(part))


def _max_batch(batch_size: int | str | None, most: int | None) -> int:
    """The command gives a number as text, and "auto:N" to ask that the size be found N times."""
    if batch_size is None or (isinstance(batch_size, str) and batch_size.partition(":")[0] == "auto"):
        return EngineConfig.max_batch if most is None else checks.integer("max_batch_size", most, 1)
    is_number = isinstance(batch_size, str) and batch_size.isdecimal()
    return checks.integer('batch_size, if not "auto",', int(batch_size) if is_number else batch_size, 1)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
