"""A gpt-oss model's chats, from its files to its replies. test_formats.py has every shape of message, with no model."""

import json

import jax.numpy as jnp
import pytest

import samesay
from samesay import Sampling
from tests import families, tiny
from tests.schemas import FLAG
from tests.serving.structured.helpers import ADD, HI
from tests.serving.structured.speaking import HARMONY

TEMPLATE = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|>
{%- if tools %}<|start|>developer<|message|>{% for x in tools %}{{ x.function.name }};{% endfor %}<|end|>{% endif %}
{%- set last = namespace(tool=none) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>
  {%- elif m.role == 'tool' %}<|start|>functions.{{ last.tool }} to=assistant<|channel|>commentary<|message|>
    {{- m.content }}<|end|>
  {%- elif m.tool_calls %}
    {%- set last.tool = m.tool_calls[0].function.name %}
    {%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif -%}
    <|start|>assistant to=functions.{{ last.tool }}<|channel|>commentary json<|message|>
    {{- m.tool_calls[0].function.arguments | tojson }}<|call|>
  {%- else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}
    {{- '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ARGUMENTS = {"a": 1, "b": 2}
CALL = f"{THOUGHT}<|channel|>commentary to=functions.add <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}<|call|>"
ANSWER = f"{THOUGHT}<|channel|>final<|message|>true<|return|>"


def engine_in(folder, endings):
    families.write(folder, "gpt_oss", max_position_embeddings=512)
    (tokenizer := tiny.byte_tokenizer()).add_special_tokens([*HARMONY, "<|return|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tiny.write_json(folder / "tokenizer_config.json", {"eos_token": "<|return|>", "chat_template": TEMPLATE})
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": list(map(tokenizer.token_to_id, endings))})
    return samesay.load(folder, num_pages=64, max_batch=1, max_step_tokens=4)


def reply_to(engine, chat, wish, **settings):
    """The reply of a model that wishes to say this, and would go on after it."""
    script = jnp.array(engine.tokenizer.encode_plainly(wish + "and on"))

    def wishing(logits, history):
        return logits + jnp.where(jnp.arange(len(logits)) == script[history.length - history.prompt_length], 99, 0.0)

    [reply] = engine.generate([chat], Sampling(seed=0, max_tokens=len(script), processors=[wishing], **settings))
    assert (reply.finish_reason, reply.reasoning) == ("stop", "Hm.")
    return reply


@pytest.mark.slow
def test_a_call_ends_at_its_token_goes_back_with_its_result_and_is_answered(tmp_path):
    with engine_in(tmp_path, ["<|return|>", "<|call|>"]) as engine:
        decode, asked = engine.tokenizer.decode, reply_to(engine, HI, CALL, tools=[ADD])
        [call] = asked.tool_calls
        assert (engine.tokenizer.tool_format, decode(asked.tokens)) == ("harmony", CALL)
        assert (asked.text, call.name, call.arguments) == ("", "add", ARGUMENTS)

        calls = [{"id": call.id, "type": "function", "function": {"name": "add", "arguments": json.dumps(ARGUMENTS)}}]
        turn = {"role": "assistant", "content": "", "reasoning_content": asked.reasoning, "tool_calls": calls}
        answer = reply_to(engine, [*HI, turn, {"role": "tool", "content": "3"}], ANSWER, tools=[ADD])
        assert (answer.text, answer.tool_calls, decode(answer.tokens)) == ("true", [], ANSWER)
        assert decode(answer.prompt_tokens).endswith(
            f"Hi<|end|><|start|>assistant{THOUGHT} to=functions.add<|channel|>commentary json<|message|>"
            '{"a": 1, "b": 2}<|call|><|start|>functions.add to=assistant<|channel|>commentary<|message|>3<|end|>'
            "<|start|>assistant"
        )


@pytest.mark.long
def test_a_call_ends_where_the_files_do_not_name_its_token_and_a_schema_binds_the_answer(tmp_path):
    with engine_in(tmp_path, ["<|return|>"]) as engine:
        asked = reply_to(engine, HI, CALL, tools=[ADD], tool_choice="required")
        assert ([x.arguments for x in asked.tool_calls], asked.text) == ([ARGUMENTS], "")
        assert engine.tokenizer.decode(asked.tokens) == CALL.replace("<|call|>", "<|return|>")
        answer = reply_to(engine, HI, ANSWER, json_schema=FLAG, template_args={"reasoning_effort": "low"})
        assert (answer.text, "Reasoning: low" in engine.tokenizer.decode(answer.prompt_tokens)) == ("true", True)
