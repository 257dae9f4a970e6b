"""Runs one section's cases, and prints each one's figures for main.py."""

import importlib
import json
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

from scripts.accelerator.cases import Case, Failed, Setting, Skipped
from scripts.accelerator.main import MARK

_SECTIONS = {
    "device": "speed.device",
    "kernels": "correctness.kernels",
    "promise": "correctness.promise",
    "engine": "speed.engine",
    "kernel-speed": "speed.kernels",
    "transformers": "peer.transformers",
}
_printing = threading.Lock()


def say(**case: object) -> None:
    with _printing:
        print(f"\n{MARK}{json.dumps(case)}", flush=True)


def run(name: str, case: Case, *, alone: bool) -> None:
    say(name=name)
    try:
        say(name=name, status="ok", figures=case())
    except Skipped as reason:
        say(name=name, status="skipped", figures={"reason": str(reason)})
    except Failed as failure:
        say(name=name, status="FAILED", figures=failure.figures)
    except Exception as error:
        traceback.print_exc()
        if alone:  # or it may be another's fault
            say(name=name, status="FAILED", figures={"error": f"{type(error).__name__}: {error!s:.500}"})
        os._exit(1)  # an illegal address spoils a GPU for the whole process, so a new one takes over


def main() -> None:
    order = json.loads(sys.argv[1])
    module, function = _SECTIONS[order["section"]].split(".")
    setting = Setting(order["toy"], order["device"][0]["figures"] if order["device"] else {})
    cases = getattr(importlib.import_module(f"scripts.accelerator.{module}"), function)(setting)
    # Checking is mostly compiling. After a crash it goes one case at a time, to find the one at fault.
    together = min(8, os.cpu_count() or 1) if module == "correctness" and not order["singly"] else 1
    with ThreadPoolExecutor(together) as pool:
        for name, case in cases:
            if name not in order["skip"]:
                pool.submit(run, name, case, alone=together == 1)


if __name__ == "__main__":
    main()
