import pytest

from tests import tiny
from tests.model.gguf_files import writing


@pytest.fixture(scope="package")
def converted(folder):
    """The tiny model's metadata and tensors."""
    return writing.convert(folder)


@pytest.fixture(scope="package")
def file(converted, tmp_path_factory):
    return writing.write(tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf", *converted)


@pytest.fixture(scope="package")
def blocked(tmp_path_factory):
    """The metadata and tensors of a model whose rows can be quantised."""
    return writing.convert(tiny.write(tmp_path_factory.mktemp("blocked"), **writing.BLOCKED))
