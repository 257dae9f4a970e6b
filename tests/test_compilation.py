import os
import subprocess
import sys
import zlib

import pytest

from samesay import InputError, compilation

WHOLE = zlib.compress(bytes(range(256)) * 9)
_RUN = """
import sys, jax
from samesay import compilation

exec(sys.argv[1])
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
compilation.keep_compilations()
for number in range(2, 6):
    assert int(jax.jit(lambda x: x * number)(3)) == 3 * number
print(events.count("cache_hits"))
"""


def entries(folder):
    return sorted(folder.glob("*-cache"))


@pytest.fixture
def hits(tmp_path):
    """Runs four programs in a new process, where a warning is an error, and says how many came from the cache."""

    def hits(before="", **environment):
        before = f"jax.config.update('jax_persistent_cache_min_compile_time_secs', 0); {before}"
        environment = os.environ | {"SAMESAY_CACHE": str(tmp_path), **environment}
        command = [sys.executable, "-W", "error::UserWarning", "-c", _RUN, before]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return int(done.stdout)

    return hits


def test_the_entries_that_were_used_longest_ago_go_first(tmp_path):
    for name, (read, written) in {"a": (9, 1), "b": (2, 2), "c": (0, 8), "d": (3, 3)}.items():
        (tmp_path / f"{name}-cache").write_bytes(b"0123456789")
        os.utime(tmp_path / f"{name}-cache", (read, written))
    (tmp_path / "b-atime").touch()
    (tmp_path / "other").write_bytes(bytes(100))
    compilation.trim(tmp_path, 29)
    assert sorted(os.listdir(tmp_path)) == ["a-cache", "c-cache", "other"]
    compilation.trim(tmp_path / "deleted meanwhile", 0)


@pytest.mark.parametrize("damaged", [b"", WHOLE[:-1], bytes(len(WHOLE)), WHOLE[:99] + b"?" + WHOLE[100:]], ids=len)
def test_a_damaged_entry_is_removed_and_a_sound_one_is_read_once(tmp_path, monkeypatch, damaged):
    read, unpacks = [], compilation._unpacks
    monkeypatch.setattr(compilation, "_unpacks", lambda entry: read.append(entry.name) or unpacks(entry))
    (tmp_path / "sound-entries.txt").write_bytes(b"\xff\0 garbled")
    (tmp_path / "a-cache").write_bytes(WHOLE)
    compilation.remove_damaged(tmp_path)
    (tmp_path / "b-cache").write_bytes(damaged)
    compilation.remove_damaged(tmp_path)
    assert (entries(tmp_path), read) == ([tmp_path / "a-cache"], ["a-cache", "b-cache"])


@pytest.mark.parametrize("value", ["0", "-1", "2GB", "nan"])
def test_a_bad_limit_is_refused(monkeypatch, value):
    monkeypatch.setenv("SAMESAY_CACHE_MB", value)
    with pytest.raises(InputError, match=f"SAMESAY_CACHE_MB must .* but is '{value}'"):
        compilation.keep_compilations()


@pytest.mark.slow
def test_a_damaged_program_is_cached_again_and_the_limit_holds_at_exit_and_on_the_way(hits, tmp_path):
    assert hits() == 0
    first, *_ = kept = entries(tmp_path / "xla")
    first.write_bytes(first.read_bytes()[:100])
    assert (hits(), hits(), len(kept)) == (3, 4, 4)

    limit = str(4 * 2.5 * first.stat().st_size / 1e6)  # programs get a quarter
    assert (hits(SAMESAY_CACHE_MB=limit) <= 2, len(entries(tmp_path / "xla"))) == (True, 2)
    killed = "compilation.atexit.register = lambda *_: None; compilation._WRITES_BETWEEN_TRIMS = 2"
    assert (hits(killed, SAMESAY_CACHE_MB="1e-6"), len(entries(tmp_path / "xla"))) == (0, 1)


@pytest.mark.slow
def test_the_users_own_folder_and_limit_for_jax_are_left_to_jax(hits, tmp_path):
    for name in ("own", "xla"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "earlier-cache").write_bytes(WHOLE if name == "xla" else b"")
    hits(SAMESAY_CACHE_MB="1e-6", JAX_COMPILATION_CACHE_DIR=str(tmp_path / "own"))
    assert [len(entries(tmp_path / name)) for name in ("own", "xla")] == [5, 1]
    hits(SAMESAY_CACHE_MB="1e-6", JAX_COMPILATION_CACHE_MAX_SIZE="1000000")
    assert len(entries(tmp_path / "xla")) == 5
