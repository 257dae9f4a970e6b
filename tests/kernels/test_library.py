import shlex
from pathlib import Path

import pytest

from samesay.kernels.cpu import build, library

# Writes where -o says, or fails as a compiler does if that is on the full disk.
_COMPILER = """#!/bin/sh
for out; do :; done
case $out in */full/*) echo "fatal error: error writing to $out: No space left on device" >&2; exit 1;; esac
case "$* $WITHOUT" in *-mamx-tile*" amx") echo "Error: no such instruction" >&2; exit 1;; esac
echo "$*" >>"$0.log"
cp {library} "$out"
"""


@pytest.fixture
def whole(tmp_path, monkeypatch):
    """The bytes of the real library, which a stand-in for the compiler copies."""
    path = library._library()._name
    (compiler := tmp_path / "c++").write_text(_COMPILER.format(library=shlex.quote(path)))
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    return Path(path).read_bytes()


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:9000] + bytes(99_000) + x[108_000:]],
    ids=["cut short", "empty", "zeroed"],
)
def test_a_damaged_library_is_built_again_and_a_whole_one_is_not(whole, tmp_path, monkeypatch, caplog, damage):
    monkeypatch.setenv("SAMESAY_CACHE", str(cache := tmp_path / "cache"))
    (path := build.build(cache, tmp_path)).write_bytes(damage(whole))
    assert library._open().samesay_supports(0)
    assert (path.read_bytes() == whole, list(cache.iterdir()), len(caplog.messages)) == (True, [path], 1)
    assert "kernels are damaged" in caplog.text
    monkeypatch.setenv("CXX", "false")
    assert library._open()._name == str(path)


@pytest.mark.usefixtures("whole")
def test_with_the_caches_disk_full_the_kernels_are_built_elsewhere(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SAMESAY_CACHE", str(tmp_path / "full"))
    assert library._open().samesay_supports(0)
    assert "No space left on device" in caplog.text


@pytest.mark.usefixtures("whole")
def test_an_instruction_set_that_the_assembler_lacks_is_left_out(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WITHOUT", "amx")
    build.build(tmp_path / "cache", tmp_path)
    assert "The amx kernels are left out" in caplog.text
    assert [f"HAS_{isa}" in (tmp_path / "c++.log").read_text() for isa in ("avx_vnni", "amx")] == [True, False]
