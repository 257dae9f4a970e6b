import pytest

from samesay import InputError, Sampling

SYSTEM = {"role": "system", "content": "Be brief."}
FITTED = Sampling(seed=0, max_tokens=20, truncate=True)


def turn(number):
    return [{"role": "user", "content": f"Q{number}" * 8}, {"role": "assistant", "content": f"A{number}" * 8}]


def test_a_long_chat_loses_as_few_of_its_oldest_turns_as_it_can_and_keeps_its_system_prompt(engine):
    chat = [SYSTEM, *(message for number in range(8) for message in turn(number))][:-1]
    with pytest.raises(InputError, match="set truncate"):
        engine.generate([chat])
    [reply], encode = engine.generate([chat], FITTED), engine.tokenizer.encode_chat
    assert reply.record["chat"]["dropped_messages"] == list(range(1, 9))
    assert reply.prompt_tokens == encode([SYSTEM, *chat[9:]])
    assert len(reply.prompt_tokens) + 20 <= 256 < len(encode([SYSTEM, *chat[7:]])) + 20
    assert reply.record["dropped_tokens"] == len(encode(chat)) - len(reply.prompt_tokens)
    assert engine.replay(reply.record) == reply


def test_a_chat_that_fits_is_left_alone(engine):
    chat = [SYSTEM, *turn(0), turn(1)[0]]
    assert engine.generate([chat], FITTED) == engine.generate([chat], Sampling(seed=0, max_tokens=20))


def test_a_result_goes_with_its_call(engine):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": "y" * 150}}]}
    chat = [turn(0)[0], call, {"role": "tool", "content": "3"}, turn(0)[1], turn(1)[0]]
    assert engine.generate([chat], FITTED)[0].record["chat"]["dropped_messages"] == [0, 1, 2, 3]


def test_the_last_turn_is_never_cut(engine):
    with pytest.raises(InputError, match="shorten the system prompt or the last turn"):
        engine.generate([[SYSTEM, *turn(0), {"role": "user", "content": "x" * 250}]], FITTED)
