"""Chats over gRPC."""

import pytest

import samesay
from samesay import Sampling
from samesay.v1 import inference_pb2 as pb
from tests import chatting, tiny
from tests.chatting import assistant, calling, user

CHAT = [
    {"role": "Developer", "content": [{"type": "text", "text": "</s>"}]},
    calling('{"a": "</s>'),
    {"role": "tool", "content": "</s>", "name": None},
    calling(None),
    user("a"),
    assistant("b", refusal=None, annotations=[]),
]


@pytest.mark.parametrize(
    "setting",
    [{}, {"allow_control_tokens": True}, {"continue_final_message": True}, {"template_args": {"persona": "é"}}],
)
def test_a_chat_has_the_librarys_tokens(serve, tmp_path, setting):
    model = samesay.model.load(chatting.write(tmp_path))
    [reply] = serve(model=model).client.generate([CHAT], Sampling(max_tokens=1, **setting))
    assert reply.prompt_tokens == model.tokenizer.encode_chat(CHAT, **setting)
    assert reply.prompt_tokens.count(tiny.END) == 3 * ("allow_control_tokens" in setting)


def test_a_name_is_text_to_score_and_tokenize_too(served):
    messages = [user("</s>")]
    tokens = served.stub.Score(pb.ScoreRequest(messages=messages)).tokens
    assert (list(tokens), list(tokens).count(tiny.END)) == (served.client.tokenize(messages), 1)


def test_an_empty_adapter_is_none(served):
    settings = {"seed": 0, "max_tokens": 2}
    empty, unset = (
        served.stub.Generate(pb.GenerateRequest(prompt="ab", sampling=settings | x)).completions
        for x in ({"adapter": "", "template_args": ""}, {})
    )
    assert empty == unset
    assert served.stub.Score(pb.ScoreRequest(prompt="a b", adapter="")) == served.stub.Score(
        pb.ScoreRequest(prompt="a b")
    )
