"""Keeps web pages out. A browser lets any page send requests to the machine that it runs on."""

from starlette.datastructures import Headers

from samesay.serving.server.settings import Settings, is_loopback, names_loopback
from samesay.serving.server.status import Refusal, Status


def check_origin(headers: Headers, settings: Settings) -> None:
    """Refuses a page on another origin, and one whose own name has been pointed at this machine (DNS rebinding).

    The second kind has no token, so a server that wants one takes any name: that of a proxy, for instance.
    """
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise Refusal(
            Status.PERMISSION_DENIED, f"a web page on another origin, {origin!r:.80}, cannot call this server"
        )
    if is_loopback(settings.host) and not settings.tokens and not names_loopback(host):
        raise Refusal(
            Status.PERMISSION_DENIED,
            f"this server answers to localhost and its addresses, but the Host header is {host!r:.80}; "
            "to call it by another name, start it with a token",
        )
