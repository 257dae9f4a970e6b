"""Runs one section's cases in this process, and tells the supervisor on stdout as each begins and ends."""

import dataclasses
import gc
import json
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from samesay.lab.chip.cases import Case, Failed, Result, Setting, Skipped

REST = "the rest"  # stands for the cases of a section that never began
_MARK = "case: "
_printing = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Order:
    section: str
    cases: str
    setting: Setting
    done: Sequence[str]
    singly: bool  # or several at once, which suits checks, since they are mostly compiling


def heard(line: str) -> Result | str | None:
    """The result, or the name of a case that begins, in a line of a worker's. Libraries print lines too."""
    if not line.startswith(_MARK) or not line.endswith("\n"):
        return None
    message = json.loads(line.removeprefix(_MARK))
    return message if isinstance(message, str) else Result(**message)


def _say(message: Result | str) -> None:
    with _printing:
        print(f"\n{_MARK}{json.dumps(message if isinstance(message, str) else vars(message))}", flush=True)


def _failure(section: str, name: str, error: Exception) -> Result:
    return Result(section, name, "FAILED", {"error": f"{type(error).__name__}: {error!s:.500}"})


def _run(order: Order, name: str, case: Case) -> None:
    _say(name)
    gc.collect()  # the last case's weights
    try:
        _say(Result(order.section, name, "ok", case()))
    except Skipped as reason:
        _say(Result(order.section, name, "skipped", {"reason": str(reason)}))
    except Failed as failure:
        _say(Result(order.section, name, "FAILED", failure.figures))
    except Exception as error:
        traceback.print_exc()
        if order.singly:  # or it may be another's fault
            _say(_failure(order.section, name, error))
        os._exit(1)  # an illegal address spoils a GPU for the whole process, so a new one takes over


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the supervisor ends it
    fields = json.loads(sys.argv[1])
    order = Order(**fields | {"setting": Setting(**fields["setting"])})
    try:
        cases = list(pkgutil.resolve_name(order.cases)(order.setting))
    except Exception as error:
        traceback.print_exc()
        _say(_failure(order.section, REST, error))
        return
    with ThreadPoolExecutor(1 if order.singly else min(8, os.cpu_count() or 1)) as pool:
        for name, case in cases:
            if name not in order.done:
                pool.submit(_run, order, name, case)


if __name__ == "__main__":
    main()
