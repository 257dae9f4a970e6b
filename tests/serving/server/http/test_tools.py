"""Loops of tool calls, with the official client and with an agent library. Neither is patched."""

import asyncio
import contextlib
import json

import openai
import pytest

import samesay
from samesay import Sampling
from samesay.serving.config import EngineConfig
from samesay.serving.core import Core
from tests import tiny
from tests.serving.server.conftest import Served
from tests.serving.server.http.conftest import CHAT, HI, Door
from tests.serving.structured.helpers import ADD, NOW

TOOLS = [{"type": "function", "function": tool} for tool in (ADD, NOW)]
SETTINGS = {"seed": 3, "logit_bias": {str(tiny.END): 20}, "max_tokens": 200}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A server and an engine whose context holds a list of tools."""
    folder = tiny.write(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)
    with contextlib.ExitStack() as stack:
        core = Core(samesay.model.load(folder), EngineConfig(num_pages=128))
        stack.callback(core.close)
        (served := Served(stack, core, {"http_port": 0}, ())).server.serve(core, "tiny")
        yield Door(served), stack.enter_context(samesay.load(folder, num_pages=128))


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_of_three_turns_goes_as_in_the_library(roomy, stream):
    (door, engine), sent, own = roomy, list(HI), list(HI)
    with door.client() as client:
        for choice in ({"type": "function", "function": {"name": "add"}}, "required", "none"):
            request = {"model": "tiny", "messages": sent, "tools": TOOLS, "tool_choice": choice, **SETTINGS}
            request["extra_body"] = {"return_token_ids": True}
            if stream:
                with client.chat.completions.stream(**request) as events:
                    [got] = events.get_final_completion().choices
            else:
                [got] = client.chat.completions.create(**request).choices
            [reply] = engine.generate([own], Sampling(tools=TOOLS, tool_choice=choice, **SETTINGS))
            calls = [(x.id, x.function.name, json.loads(x.function.arguments)) for x in got.message.tool_calls or ()]
            assert calls == [(x.id, x.name, x.arguments) for x in reply.tool_calls]
            assert (got.finish_reason, bool(calls)) == (("stop", False) if choice == "none" else ("tool_calls", True))
            assert stream or (got.prompt_token_ids, got.token_ids) == (reply.prompt_tokens, reply.tokens)
            results = [{"role": "tool", "tool_call_id": call[0], "content": "3"} for call in calls]
            sent, own = [*sent, got.message, *results], [*own, reply.message, *results]
    assert door.call("/tokenize", {"messages": own[:-1], "tools": TOOLS}).body["tokens"] == reply.prompt_tokens


def test_a_request_may_name_the_format(roomy):
    (door, engine), settings = roomy, {"tools": TOOLS, "tool_choice": "required", "tool_format": "gemma4", **SETTINGS}
    [reply], [got] = (
        engine.generate([HI], Sampling(**settings)),
        door.call(CHAT, {"messages": HI, **settings}).body["choices"],
    )
    assert [call["id"] for call in got["message"]["tool_calls"]] == [call.id for call in reply.tool_calls] != []
    assert engine.tokenizer.decode(reply.tokens).startswith("<|tool_call>call:")


def test_without_parallel_calls_only_the_first_is_returned(roomy):
    request = {"messages": HI, "tools": TOOLS[1:], "tool_choice": "required", "seed": 1, "max_tokens": 150}
    request["logit_bias"] = {str(tiny.END): -20}
    several, one = (
        roomy[0].call(CHAT, request | {"parallel_tool_calls": parallel}).body["choices"][0]["message"]["tool_calls"]
        for parallel in (True, False)
    )
    assert (len(several) > 1, one) == (True, several[:1])


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_calls_a_tool_hands_off_and_answers(roomy, monkeypatch, stream):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)
    seen = []

    @agents.function_tool
    def switch(on: bool) -> str:
        seen.append(on)
        return "done"

    async def run():
        async with roomy[0].client(openai.AsyncOpenAI) as client:
            model = agents.OpenAIChatCompletionsModel("tiny", client)

            def agent(name, choice, **rest):
                settings = agents.ModelSettings(tool_choice=choice, extra_args=SETTINGS, include_usage=stream or None)
                return agents.Agent(name, instructions="Help.", model=model, model_settings=settings, **rest)

            second = agent("second", "switch", tools=[switch], output_type=bool)
            first = agent("first", "transfer_to_second", handoffs=[second])
            config = agents.RunConfig(tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(first, "Hi", run_config=config)
            result = agents.Runner.run_streamed(first, "Hi", run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    assert (len(result.raw_responses), result.last_agent.name, len(seen)) == (3, "second", 1)
    assert isinstance(result.final_output, bool)
    assert result.context_wrapper.usage.output_tokens > 0
