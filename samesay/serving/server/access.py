"""Who may call a server, and which callers share cached prefixes."""

import hashlib
from collections.abc import Sequence

from samesay.serving.server.status import Refusal, Status


class Access:
    def __init__(self, tokens: Sequence[str]) -> None:
        # Keyed by digest, so that the time a look-up takes says nothing about a token.
        self._partitions = {_digest(token): f"token {number}" for number, token in enumerate(tokens)}

    def partition(self, authorization: str, peer_host: str) -> str:
        """Checks a call's authorization header, and names the caller's partition of the prefix cache."""
        if not self._partitions:
            return f"peer {peer_host}"
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() == "bearer" and (partition := self._partitions.get(_digest(token))):
            return partition
        raise Refusal(Status.UNAUTHENTICATED, "send a token that the server knows, as 'authorization: Bearer ...'")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()
