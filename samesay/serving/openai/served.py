"""What reading and writing OpenAI's bodies needs to know of the served model."""

import dataclasses
import functools
import hashlib
import json
import logging

from samesay.model import Tokenizer
from samesay.serving.core import Core
from samesay.serving.inputs.suggested import Suggested

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Served:
    name: str
    fingerprint: str  # the engine's, and a hash of any defaults, since they too decide a reply
    tokenizer: Tokenizer
    vocabulary: int
    adapters: tuple[str, ...]  # each is also the name of a model
    suggested: Suggested  # for the settings that a request leaves out

    @classmethod
    def of(cls, core: Core, name: str) -> "Served":
        weights, inputs = core.weights, core.inputs
        if (suggested := Suggested.of(weights.pretrained)).warning:
            logger.warning("%s", suggested.warning)
        name = name.encode(errors="replace").decode()
        fingerprint = core.fingerprint
        if defaults := suggested.settings:
            fingerprint += f"-{hashlib.sha256(json.dumps(defaults, sort_keys=True).encode()).hexdigest()[:8]}"
        return cls(name, fingerprint, inputs.tokenizer, inputs.vocabulary, tuple(weights.adapters), suggested)

    def ready(self) -> "Served":
        """Reads every token's bytes now, so that the first request for logprobs does not wait for it."""
        _ = self.token_bytes
        return self

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        return self.tokenizer.token_bytes(self.vocabulary)

    def token_text(self, token: int) -> str:
        r"""A token as OpenAI spells it: its text, or for part of a character, as in "bytes:\xe2\x80"."""
        try:
            return self.token_bytes[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes[token])
