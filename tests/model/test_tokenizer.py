import pytest
import xxhash

import samesay
from samesay import CheckpointError, InputError
from samesay.model import Tokenizer
from samesay.model.files.folder import Files
from tests import tiny, tokenizer_files

HI = [{"role": "user", "content": "Hi"}]


def read(folder):
    return Tokenizer.read(Files(folder, None))


def with_template(folder, template):
    (tiny.write(folder) / "chat_template.jinja").write_text(template)
    return read(folder)


def test_there_is_exactly_one_start_token_whoever_adds_it(folder):
    tokenizer = read(folder)
    for tokens in (tokenizer.encode("Hi"), tokenizer.encode("<s>Hi"), tokenizer.encode_chat(HI)):
        assert (tokens[0], tokens.count(tiny.START)) == (tiny.START, 1)


def test_text_comes_back_as_it_went_in(folder):
    tokenizer, text = read(folder), "  the\t λέξη 空 👩‍🔬\r\n"
    assert tokenizer.decode(tokenizer.encode(text)) == f"<s>{text}"


def test_a_trainers_truncation_and_padding_are_turned_off(tmp_path):
    saved = tiny.byte_tokenizer()
    saved.enable_truncation(4)
    saved.enable_padding(length=50)
    saved.save(str(tiny.write(tmp_path) / "tokenizer.json"))
    assert len(read(tmp_path).encode("0123456789")) == 11


def test_templates_get_the_helpers_that_they_expect(tmp_path):
    template = "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    tokenizer = with_template(tmp_path, template)
    tokens = tokenizer.encode_chat([{"role": "user", "content": "<é>"}, *HI])
    assert tokenizer.decode(tokens) == '{"role": "user", "content": "<é>"}'


def test_the_default_of_several_named_templates_is_used(tmp_path):
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "{{ eos_token }}"}]
    settings = {"chat_template": templates, "eos_token": {"content": "</s>"}}
    tiny.write_json(tiny.write(tmp_path) / "tokenizer_config.json", settings)
    assert read(tmp_path).encode_chat(HI) == [tiny.END]


def test_a_date_that_only_the_template_for_tools_shows_counts(tmp_path):
    templates = [{"name": "tool_use", "template": "{{ strftime_now('%Y') }}"}, {"name": "default", "template": "a"}]
    tiny.write_json(tiny.write(tmp_path) / "tokenizer_config.json", {"chat_template": templates})
    assert read(tmp_path).shows_date


def test_a_chat_takes_bare_tools_and_refuses_an_unknown_format(folder):
    tokenizer = read(folder)
    assert "add" in tokenizer.decode(tokenizer.encode_chat(HI, tools=[{"name": "add"}]))
    with pytest.raises(InputError, match="tool_format must be one of"):
        tokenizer.encode_chat(HI, tool_format="hermez")


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", InputError, "roles must alternate"),
        ("{{ messages.append(1) }}", InputError, "unsafe"),
        ("{{ messages.__class__.__base__ }}", InputError, "unsafe"),
        ("{% for %}", CheckpointError, "chat_template.jinja: the chat template is not valid"),
        ("{{" + "(" * 5000 + "1" + ")" * 5000 + "}}", CheckpointError, "chat template is not valid"),
        ("{% for _ in messages %}" * 30 + "{% endfor %}" * 30, CheckpointError, "chat template is not valid"),
        (
            "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
            InputError,
            r"chat_template.jinja takes over 100\d{4} steps",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_template_that_fails_or_leaves_its_sandbox_says_so(tmp_path, template, error, message):
    with pytest.raises(error, match=message):
        with_template(tmp_path, template).encode_chat(HI)


def test_a_model_without_a_template_refuses_chats(tmp_path):
    (tiny.write(tmp_path) / "tokenizer_config.json").unlink()
    with pytest.raises(InputError, match="no chat template"):
        read(tmp_path).encode_chat(HI)


@pytest.mark.parametrize("name", tokenizer_files.CASES)
def test_files_that_disagree_give_transformers_tokens_and_only_other_ids_change_the_fingerprint(tmp_path, name):
    tokenizer = read(tokenizer_files.write(tmp_path, case := tokenizer_files.CASES[name]))
    assert tokenizer.encode(case.text) == list(map(tokenizer.id_of, case.tokens.split()))
    if case.base != "merges":
        plain = f"xxh3:{xxhash.xxh3_128_hexdigest((tmp_path / 'tokenizer.json').read_bytes())}"
        assert (tokenizer.fingerprint == plain) == case.is_as_before


def test_a_token_that_only_the_config_calls_special_stays_text_in_a_message(tmp_path):
    listed = {"263": tokenizer_files.entry("STOP")}
    tokenizer = read(
        tokenizer_files.write(tmp_path, tokenizer_files.Case("bytes", {"added_tokens_decoder": listed}, "", ""))
    )
    assert tokenizer.encode("STOP") == [tiny.START, 263]
    assert 263 not in tokenizer.encode_chat([{"role": "user", "content": "STOP"}])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("merges.txt", "#version: 0.2\nt h e\n", "line 2 of merges.txt must have two tokens"),
        ("merges.txt", "", "merges.txt beside .* is empty"),
        ("merges.txt", "no such\n", "vocab.json is not a valid tokenizer"),
        ("config.json", "{}", "do not say how to split a text"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": {}}}', "each key must be a token id, but one is 'x'"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"1": {}}}', "content is missing"),
        ("tokenizer_config.json", '{"additional_special_tokens": "<x>"}', "must be a list of tokens"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tokenizer_files.write(tmp_path, tokenizer_files.CASES["GPT-2's merges"]) / name).write_text(content)
    with pytest.raises(CheckpointError, match=message):
        read(tmp_path)


def test_qwen35s_merges_are_not_split_by_the_rule_of_qwen2_which_its_files_name(tmp_path):
    case = tokenizer_files.Case("merges", {"tokenizer_class": "Qwen2Tokenizer"}, "", "", model_type="qwen3_5")
    with pytest.raises(CheckpointError, match=r"class, Qwen3_5Tokenizer, is not .* save a tokenizer.json"):
        read(tokenizer_files.write(tmp_path, case))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_merges_are_read_however_an_editor_saved_them(tmp_path, encoding):
    before = read(tokenizer_files.write(tmp_path, tokenizer_files.CASES["GPT-2's merges"])).fingerprint
    (path := tmp_path / "merges.txt").write_bytes((path.read_text().replace("\n", " \r\n") + "\r\n").encode(encoding))
    assert read(tmp_path).fingerprint == before


@pytest.mark.slow
def test_templates_in_files_of_their_own_are_used_and_travel_with_the_model(tmp_path, hub):
    source = tiny.write(tmp_path / "source")
    tiny.write_json(source / "chat_template.json", {"chat_template": "a processor's"})
    assert read(source).template.text == tiny.TEMPLATE
    tiny.write_json(source / "tokenizer_config.json", {})
    (source / "additional_chat_templates").mkdir()
    for name, text in (("tool_use", "{{ tools[0].function.name }}"), ("rag", "documents")):
        (source / "additional_chat_templates" / f"{name}.jinja").write_text(text)
    hub.publish("lab/tiny", source)
    loaded = samesay.model.load("lab/tiny")
    samesay.model.save(loaded, tmp_path / "saved")
    samesay.model.export(loaded, tmp_path / "exported")
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
    for folder in (tmp_path / "saved", tmp_path / "exported"):
        tokenizer = samesay.model.load(folder).tokenizer
        texts = [tokenizer.decode(tokenizer.encode_chat(HI, tools=given)) for given in ((), tools)]
        assert texts == ["a processor's", "f"]
        assert (folder / "additional_chat_templates" / "rag.jinja").read_text() == "documents"
