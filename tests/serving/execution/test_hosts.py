"""Two processes on loopback, with two devices each."""

import json
import os
import socket
import subprocess
import sys

import pytest

import samesay
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def both(tmp_path):
    """Runs a scenario of host.py. Gives each process's exit status, result and standard error."""
    folder = tiny.write(tmp_path / "model", **tiny.WIDE)

    def run(scenario):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        processes = []
        try:
            for rank in "01":
                with (tmp_path / f"out{rank}").open("w") as out, (tmp_path / f"err{rank}").open("w") as err:
                    command = [sys.executable, "-m", "tests.serving.execution.host", folder, port, rank, scenario]
                    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
                    processes.append(subprocess.Popen(command, stdout=out, stderr=err, env=environment))
            statuses = [process.wait(timeout=400) for process in processes]
        finally:
            for process in processes:
                process.kill()
        results = [(tmp_path / f"out{rank}").read_text().partition("result:")[2] for rank in "01"]
        errors = [(tmp_path / f"err{rank}").read_text() for rank in "01"]
        return statuses, [json.loads(result.splitlines()[0]) if result else None for result in results], errors

    return run


@pytest.mark.parametrize("scenario", [pytest.param("work", marks=pytest.mark.long), "replicas"])
def test_both_get_the_same_replies_and_they_match_one_device(both, tmp_path, scenario):
    statuses, (first, second), errors = both(scenario)
    assert statuses == [0, 0], errors
    assert first == second
    assert [reply["finish_reason"] for reply in first["replies"][:3]] == ["length"] * 3
    assert len({reply["record"]["sampling"]["seed"] for reply in first["replies"]}) == 4
    assert first["replayed"] == first["replies"][0]
    with samesay.load(tmp_path / "model", num_pages=16) as one:
        assert [first["scores"]] == one.score([tiny.tokens(30)])
        assert all(one.replay(reply["record"]).logprobs == reply["logprobs"] for reply in first["replies"][:3])


@pytest.mark.long
def test_they_keep_the_promise(both):
    statuses, results, errors = both("promise")
    assert statuses == [0, 0], errors
    assert [list(result.values()) for result in results] == [[True] * 18] * 2


@pytest.mark.long
def test_different_calls_are_an_error_on_both(both):
    _, results, errors = both("diverge")
    assert all("made different calls" in result for result in results), errors


@pytest.mark.long
def test_a_constraint_that_fails_on_one_alone_is_an_error_on_both(both):
    _, results, errors = both("stuck")
    assert all("disagree on a constraint's failure" in result for result in results), errors


def test_an_exception_in_one_is_an_error_in_the_other(both):
    statuses, results, errors = both("raise")
    assert (statuses[0], "the user's own fault" in errors[0]) == (1, True)
    assert "made different calls" in results[1]


def test_different_settings_are_refused_on_both(both):
    statuses, _, errors = both("settings")
    assert 0 not in statuses
    assert all("InputError: the processes of the mesh did not all load the same" in error for error in errors)


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.long)])
def test_if_one_dies_the_other_ends_with_an_error(both, victim):
    statuses, results, errors = both(f"kill {victim}")
    assert statuses[victim] == 9
    assert statuses[1 - victim] != 0
    assert results == [None, None]
    # Whichever notices first: the engine's next exchange, or JAX's own watch over its processes.
    assert "the engine has failed" in errors[1 - victim] or "JAX distributed service detected" in errors[1 - victim]
