import pytest

from samesay import CheckpointError, InputError
from samesay.model import Tokenizer
from samesay.model.files.folder import Files
from tests import tiny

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
