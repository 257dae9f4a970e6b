"""A hub's revisions at each door: for the model, a draft and an adapter, and again in a replay."""

import json

import pytest

from tests import families, tiny
from tests.cli.test_batch import FLAGS


@pytest.mark.slow
def test_a_reply_of_a_revision_replays_on_it_with_or_without_the_hub(run, hub, folder, pretrained, tmp_path):
    hub.publish("lab/tiny", tiny.write(tmp_path / "newest", tiny.weights(seed=1)))
    hub.publish("lab/tiny", folder, "step1000")
    families.random_adapter(pretrained().model, rank=3).save(tmp_path / "lora")
    hub.publish("lab/lora", tmp_path / "lora", "v1")
    asked = "a", *FLAGS, "--seed=1", "--json"
    expected = json.loads(run("generate", *asked)[1])["record"]
    for model, flags in (("lab/tiny", ["--revision=step1000"]), ("lab/tiny@step1000", [])):
        _, out, _ = run("generate", *asked, *flags, model=model)
        assert json.loads(out)["record"] == expected
        hub.fail(503)
        assert run("replay", "-", "--num-pages=64", stdin=out, model=None)[0] == 0
        hub.recover()
    for flag, name in (("--draft", "lab/tiny"), ("--adapter", "lab/lora")):
        status, _, err = run("generate", *asked, f"{flag}={name}@step7")
        assert (status, f"{name} has no revision 'step7'" in err) == (1, True)
