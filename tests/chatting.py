"""Tokenizers and a template with the control tokens of a model that reasons and calls tools."""

import tokenizers

from samesay.model import Tokenizer
from samesay.model.files.folder import Files
from tests import tiny

SPECIAL = ["<|open|>", "<|close|>"]
NOT_SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<turn>", "<|fill|>"]
WORDS = ["<table>", "\t\t"]  # added, but they control nothing
CONTROLS = ["<s>", "</s>", *SPECIAL, *NOT_SPECIAL]
TEMPLATE = """{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{{ persona }}
{%- for m in messages %}<|open|>{{ m.role }}<turn>
{%- set thought, _, said = m.content.rpartition('</think>') %}
{%- if loop.last and (thought or m.reasoning_content) %}
{{- '<think>' + (m.reasoning_content or thought.removeprefix('<think>')) + '</think>' }}
{%- endif %}{{ said }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|close|>
{%- endfor %}
{%- if add_generation_prompt %}<|open|>assistant<turn>{{ '<think></think>' if enable_thinking is false }}{% endif %}"""


def write(folder, template=TEMPLATE, inner=None):
    """The tiny checkpoint, with those tokens added to a tokenizer."""
    inner = inner or tiny.byte_tokenizer()
    inner.add_special_tokens([SPECIAL[0], tokenizers.AddedToken(SPECIAL[1], rstrip=True, normalized=False)])
    inner.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in NOT_SPECIAL + WORDS])
    inner.save(str(tiny.write(folder) / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def read(folder):
    return Tokenizer.read(Files(folder, None))


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(arguments):
    return assistant(
        None, tool_calls=[{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}]
    )
