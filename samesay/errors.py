"""Everything that samesay raises on purpose."""


class Error(Exception):
    """The base of samesay's errors. The message names the cause."""


class InputError(Error, ValueError):
    """A prompt, setting or record was refused before any work started."""


class CheckpointError(Error):
    """A model could not be found, is damaged, or needs something that samesay does not implement."""


class ReplayError(Error):
    """A record did not give its reply again. The message names what differs."""


class EngineError(Error):
    """The engine is closed, or could not do work that it had accepted."""


class ServerError(Error):
    """A server refused a request, failed, or could not be reached. `code` is the gRPC status, as in "UNAVAILABLE"."""

    def __init__(self, message: str, code: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.code = code
