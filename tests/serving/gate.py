import queue

from samesay.serving.device.runner import Runner


class Gate:
    """Holds the engine's thread at the start of each step, so that a test can act at an exact moment."""

    def __init__(self, monkeypatch):
        self._arrived, self._orders, self._shut = queue.Queue(), queue.Queue(), True
        run = Runner.start

        def gated(*arguments):
            if self._shut:
                self._arrived.put(None)
                if failure := self._orders.get(timeout=60):
                    raise failure
            return run(*arguments)

        monkeypatch.setattr(Runner, "start", gated)

    def reach(self, step):
        """Returns when the engine is about to run this step, counting from 1."""
        self._arrived.get(timeout=60)
        for _ in range(step - 1):
            self.advance()

    def advance(self):
        """Lets one step run, and returns when the engine is about to run the next."""
        self._orders.put(None)
        self._arrived.get(timeout=60)

    def open(self, failure=None):
        self._shut = False
        self._orders.put(failure)
