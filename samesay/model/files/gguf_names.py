"""Which GGUF files a model's name means, in a folder or on the hub."""

import os
import re
from collections.abc import Collection

from samesay.errors import CheckpointError
from samesay.model.files import buckets

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# An image encoder, a head that predicts further tokens, statistics, and a hidden file.
_NO_MODEL = re.compile(r"mmproj|^mtp-|(^|[-_.])imatrix(_[a-z]+)?\.gguf$|^\.", re.IGNORECASE)
_OTHER_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin|samesay\.json")
_MOST_LISTED = 40


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_file(path: buckets.AnyPath) -> bool:
    """Whether a file is GGUF, by its name or else by its start. Ollama's have no suffix."""
    if not buckets.in_bucket(path) and not os.path.isfile(path):  # a pipe, say
        return False
    if is_gguf(path.name):
        return True
    with buckets.failing_as(f"cannot read {path}"), path.open("rb") as file:
        return file.read(4) == b"GGUF"


def is_path(model: str) -> bool:
    """Whether a name was meant for a GGUF file on this machine, and not for the hub."""
    return is_gguf(model) and os.path.isdir(os.path.dirname(model) or ".")


def split_hub_name(model: str) -> tuple[str, str]:
    """A hub name without the part that chooses a file, and that part: "/file.gguf", ":Q4_0" or nothing."""
    found = re.fullmatch(r"([^/:@]+/[^/:@]+)(/[^@]+\.(?i:gguf)|:[^/:@]+)(@.*)?", model)
    return (found[1] + (found[3] or ""), found[2]) if found else (model, "")


def parts(name: str) -> list[str]:
    """All the files of the model that has this one."""
    if not (split := _SPLIT.fullmatch(name)) or not 1 <= int(split[2]) <= int(split[3]):
        return [name]
    return [f"{split[1]}-{number + 1:05}-of-{split[3]}{split[4]}" for number in range(int(split[3]))]


def choose(model: str, names: Collection[str], choice: str, *, on_hub: bool) -> str | None:
    """The GGUF file that is meant among a model's files. None if it has none, or has weights of another kind."""
    if choice.startswith("/") and choice[1:] in names:
        return choice[1:]
    if not choice and any(map(_OTHER_WEIGHTS.fullmatch, names)):
        return None
    models = {x: _SPLIT.fullmatch(x) for x in names if is_gguf(x) and not _NO_MODEL.search(x.rpartition("/")[2])}
    stems = {(split[1] if split else x[: -len(".gguf")]): x for x, split in sorted(models.items(), reverse=True)}
    fitting = sorted(stems)
    if choice:
        # As a whole word, so that F16 is not BF16. Q4_K_M is not UD-Q4_K_M either, if there are both.
        word = re.compile(rf"(^|[-./_]){re.escape(choice[1:])}($|[-./])", re.IGNORECASE)
        fitting = [stem for stem in fitting if choice[0] == ":" and word.search(stem)]
        plain = [stem for stem in fitting if not re.search(rf"UD-{re.escape(choice[1:])}", stem, re.IGNORECASE)]
        fitting = plain or fitting
    if len(fitting) == 1:
        return stems[fitting[0]]
    if not stems:
        if choice:
            raise CheckpointError(f"{model} has no GGUF file, so {choice} chooses none")
        return None
    listed = [stems[stem] for stem in fitting or sorted(stems)]
    more = f", and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
    tag = re.split(r"[-./]", (fitting or sorted(stems))[0])[-1]
    how = f"{model.rstrip('/')}/{listed[0]}" + (f" or {model}:{tag}" if on_hub and not (choice and fitting) else "")
    count = f"{len(fitting)} GGUF models" if fitting else "no GGUF model"
    raise CheckpointError(
        f"{model} has {count}{f' for {choice[1:]}' if choice else ''}; name one, as in {how}. "
        f"It has {', '.join(listed[:_MOST_LISTED])}{more}"
    )
