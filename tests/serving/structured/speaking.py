"""Takes a reply through a request's masks and its parser, with no model."""

import random
from typing import NamedTuple

import numpy as np
import tokenizers

from samesay import Sampling
from samesay.cache.spec import Spec
from samesay.serving.config import EngineConfig
from samesay.serving.inputs.processor import InputProcessor
from samesay.serving.outputs.detokenizer import Detokenizer
from samesay.serving.outputs.parser import ReplyParser
from samesay.serving.structured.state import GrammarCompiler, GrammarState
from samesay.serving.structured.vocabulary import allows
from tests import chatting, tiny

CONTROLS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>", "<|tool_call>"]
CONTROLS += ["<tool_call|>", '<|"|>', "<start_function_call>", "<end_function_call>", "<escape>", "<|tool_call|>"]
CONTROLS += ["<|/tool_call|>", "<function_calls>", "</function_calls>"]
HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"]


def tokenizer_in(folder, template=tiny.TEMPLATE, *, inner=None, special=(), ordinary=()):
    inner = inner or tiny.byte_tokenizer()
    inner.add_special_tokens(list(special))
    inner.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in ordinary])
    inner.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    tiny.write_json(folder / "tokenizer_config.json", settings)
    return chatting.read(folder)


class Heard(NamedTuple):
    text: str = ""
    calls: list = []  # noqa: RUF012
    reasoning: str = ""


class Speaker:
    def __init__(self, tokenizer):
        self.tokenizer, config = tokenizer, EngineConfig().resolve(2048, 512, (Spec(),))
        compiler = GrammarCompiler(tokenizer, 301, [tiny.END])
        self.inputs = InputProcessor(tokenizer, 301, [tiny.END], config, lambda: 0, compiler, (2, 8))

    def say(self, text, prompt="Hi", **settings):
        """What is made of a text and then the end token, or None if one of its tokens is masked out."""
        request = self.inputs.request(prompt, Sampling(**settings))
        tokens = self.tokenizer.encode_plainly(text) if isinstance(text, str) else text
        state = request.rules and GrammarState(request.rules)
        for token in [*tokens, tiny.END] if state else ():
            if (mask := state.allowed()) is not None and not allows(mask, token):
                return None
            if token != tiny.END:
                state.add(token)
        return self._heard(request, tokens)

    def babble(self, seed, prompt="Hi", liked=b'"]})<>\n', **settings):
        """The same, of a reply that is drawn from what the masks allow. It tends to close what it has opened."""
        request, draw = self.inputs.request(prompt, Sampling(**settings)), random.Random(seed)
        state, tokens, spelled = GrammarState(request.rules), [], request.rules.vocabulary.bytes
        weights = np.array([40 if x[:1] in liked else 1 if x.isascii() else 0.01 for x in spelled])
        while True:
            mask = request.rules.vocabulary.everything if (mask := state.allowed()) is None else mask
            bits = np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(spelled)]
            [token] = draw.choices(range(len(spelled)), weights * bits)
            if token == tiny.END:
                return self._heard(request, tokens)
            assert len(tokens) < 3000, self.tokenizer.decode(tokens)
            state.add(token)
            tokens.append(token)

    def _heard(self, request, tokens):
        detokenizer = Detokenizer(self.tokenizer, request.tokens)
        if request.outline is None:
            return Heard("".join(map(detokenizer.push, tokens)))
        parser = ReplyParser(request.outline)
        parts = [*(parser.push(detokenizer.push(token)) for token in tokens), parser.flush(detokenizer.flush())]
        calls, unread = parser.tool_calls(request.sampling, 0)
        assert unread is None, self.tokenizer.decode(tokens)
        named = [(call.name, call.arguments) for call in calls]
        return Heard("".join(x.text for x in parts), named, "".join(x.reasoning for x in parts))
