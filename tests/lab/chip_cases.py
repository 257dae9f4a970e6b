"""Cases for the supervisor's workers to import. They need no JAX, so a worker starts at once."""

import os
import signal
import time

from samesay.lab.chip.cases import Failed


def device(setting):
    yield "setup", lambda: {"chip": "Mock", "platform": "gpu"}


def troubled(setting):
    def finds_a_fault():
        raise Failed({"error": "wrong"})

    yield "raises", lambda: 1 / 0
    yield "dies", lambda: os._exit(3)
    yield "hangs", lambda: time.sleep(60)
    yield "finds a fault", finds_a_fault
    yield "works", lambda: print("noise", end="") or {"x": 1}


def deadly(setting):
    yield "bystander", lambda: time.sleep(0.2) or {}
    yield "dies", lambda: os._exit(3)


def slow(setting):
    yield "hangs", lambda: time.sleep(60)


def interrupted(setting):
    yield "hangs", lambda: (os.kill(os.getppid(), signal.SIGINT), time.sleep(60))


def unlisted(setting):
    raise ValueError("no kernels")


def told(setting):
    yield "told", lambda: {"kernels": os.environ.get("SAMESAY_KERNELS"), "shapes": setting.shapes} | setting.device
