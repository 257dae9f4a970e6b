"""Has a model write its own calibration text."""

import contextlib
import datetime
from typing import Any

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from samesay.decode import Sampling
from samesay.errors import EngineError
from samesay.lab.calibration import prompts
from samesay.model import Pretrained, Tokenizer
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine

FORMAT = "int4"  # of the writer, which so fits wherever the result does
_TEMPERATURE = 1.0
_DATE = datetime.datetime(2025, 1, 1)  # for a chat template that shows it
_AT_ONCE = 32  # windows, which bounds the cache


def write_windows(writer: Pretrained, length: int, count: int, seed: int) -> Int[np.ndarray, "count length"]:
    """Windows of tokens that each start with a prompt, and go on with what the model draws, past any end token."""
    starts = [_tokens(writer.tokenizer, prompt)[: length // 2] for prompt in prompts.varied(count)]
    batch = min(count, _AT_ONCE)
    pages = batch * -(-length // EngineConfig.page_size)
    config = EngineConfig(num_pages=pages, max_batch=batch, max_context=length, prefix_cache=False)
    total = sum(length - len(start) for start in starts)
    with Engine(writer, config) as engine, tqdm(desc="Writing", total=total, unit="token", mininterval=2) as progress:

        def sampling(number: int) -> Sampling:
            return Sampling(
                temperature=_TEMPERATURE, seed=seed, first_sample=number, max_tokens=length, ignore_eos=True
            )

        handles = [engine.submit(start, sampling(number)) for number, start in enumerate(starts)]
        for handle in handles:
            while not handle.done():
                with contextlib.suppress(TimeoutError):
                    handle.result(timeout=1)
                progress.update(engine.stats().generated_tokens - progress.n)
        replies = [handle.result()[0] for handle in handles]
        if failed := next((reply for reply in replies if reply.error), None):
            raise EngineError(f"the model could not write its calibration text: {failed.error}")
        progress.update(total - progress.n)
    return np.array([[*reply.prompt_tokens, *reply.tokens] for reply in replies], np.int32)


def description(seed: int) -> dict[str, Any]:
    """What a recipe says of text that the model wrote."""
    return {"by": FORMAT, "prompts": prompts.VERSION, "seed": seed, "temperature": _TEMPERATURE}


def _tokens(tokenizer: Tokenizer, prompt: prompts.Prompt) -> list[int]:
    if not prompt.is_chat:
        return tokenizer.encode(prompt.text)
    if tokenizer.chat_fingerprint is None:  # a base model
        return tokenizer.encode(f"Question: {prompt.text}\n\nAnswer:")
    return tokenizer.encode_chat([{"role": "user", "content": prompt.text}], now=_DATE)
