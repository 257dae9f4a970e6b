"""GGUF files that are whole, damaged or absurd."""

import random
import struct

import gguf
import numpy as np
import pytest

from samesay import CheckpointError
from samesay.model.checkpoints.gguf import header
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from tests.model.gguf_files import writing


def read(content, size=None):
    """The header of these bytes, with zeros after them up to `size`."""

    def fetch(start, count):
        assert count <= 1 << 20, "nothing here calls for more than the first fetch"
        return content[start : start + count].ljust(count, b"\0")

    return header.read("a.gguf", size or len(content), fetch)


def start(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def text(content):
    return struct.pack("<Q", len(content)) + content


def tensor(name=b"t", shape=(32,), kind=0, at=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, at)


def test_a_header_is_what_the_package_reads(tmp_path, blocked, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_FETCH", 16)
    path = writing.write(tmp_path / "a.gguf", blocked[0], writing.quantised(blocked[1], "Q4_1"))
    ours, theirs = read(path.read_bytes()), gguf.GGUFReader(path)
    assert {key: x.tolist() if isinstance(x, np.ndarray) else x for key, x in ours.metadata.items()} == blocked[0]
    assert [(x.name, x.shape[::-1], x.kind, x.start, x.rows * x.row_bytes) for x in ours.tensors] == [
        (x.name, tuple(x.shape), x.tensor_type, x.data_offset, x.n_bytes) for x in theirs.tensors
    ]


HUGE = 2**63
BAD = {
    "does not start with GGUF": b"<!DOCTYPE html>",
    "has GGUF version 1,": b"GGUF\1\0\0\0",
    "is big-endian": b"GGUF\0\0\0\3",
    f"claims {HUGE} tensors": start(tensors=HUGE),
    f"claims {HUGE} keys": start(keys=HUGE),
    "runs past its": start(keys=1) + struct.pack("<Q", HUGE),
    "claims over 67108864 bytes": start(keys=1) + struct.pack("<Q", 10**10),
    "claims 2097153 numbers": start(keys=2) + text(b"j") + bytes(5) + text(b"k") + struct.pack("<IIQ", 9, 0, 1 << 21),
    "claims 1000000001 strings": start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 10**9),
    "'k' has the unknown type 9": start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1),
    "has '' twice": start(keys=2),
    "at byte 32 is not UTF-8": start(keys=1) + text(b"\xff"),
    "general.alignment is 0": start(keys=1) + text(b"general.alignment"),
    "has 5 axes": start(1) + tensor(shape=(1,) * 5),
    "has the type 999": start(1) + tensor(kind=999),
    r"shape \(33,\), which Q4_0 cannot hold": start(1) + tensor(shape=(33,), kind=2),
    "'u' overlaps another": start(2) + tensor() + tensor(b"u", at=32),
    "is cut short: it has 1000000000000 bytes": start(1) + tensor(shape=(HUGE, HUGE)),
}


@pytest.mark.parametrize("message", BAD)
def test_an_absurd_header_is_refused_before_much_is_read(message):
    with pytest.raises(CheckpointError, match=f"^a.gguf.*{message}"):
        read(BAD[message], 10**12)


def test_a_file_that_is_cut_anywhere_is_refused(file):
    content = file.read_bytes()
    for size in (1, 5, 23, *range(24, 9000, 211), len(content) - 40):
        with pytest.raises(CheckpointError, match=r"cut short|not a GGUF file"):
            read(content[:size])


def test_a_file_that_shrinks_while_it_loads_is_an_error(tmp_path, converted):
    weights = Source(Files(path := writing.write(tmp_path / "a.gguf", *converted), None)).weights(None, None)
    path.write_bytes(b"")
    with pytest.raises(CheckpointError, match="is cut short"):
        weights.read(weights.empty.norm.weight.get_value())


def test_a_type_that_cannot_be_widened_is_named(tmp_path, converted):
    tensors = converted[1] | {"output.weight": np.zeros((301, 72), np.int8)}
    with pytest.raises(CheckpointError, match=r"'output\.weight' is I8, which is not supported"):
        Source(Files(writing.write(tmp_path / "a.gguf", converted[0], tensors), None))


@pytest.mark.parametrize("count", [20, pytest.param(3000, marks=pytest.mark.long)])
def test_a_changed_byte_in_a_header_is_harmless_or_a_short_error(tmp_path, file, count):
    content, rng, path = file.read_bytes(), random.Random(count), tmp_path / "a.gguf"
    end, messages = read(content).tensors[0].start, []
    for _ in range(count):
        at = rng.choice([rng.randrange(700), rng.randrange(end), end - 1 - rng.randrange(1800)])
        path.write_bytes(content[:at] + bytes([rng.choice([0, 1, 255, rng.randrange(256)])]) + content[at + 1 :])
        try:
            Source(Files(path, None))
        except CheckpointError as error:
            messages.append(str(error))
    assert len(messages) > count // 4
    assert all("a.gguf" in message and "\n" not in message and len(message) < 600 for message in messages)
