"""Runs the check's sections, each in a process of its own, so that a case that crashes or hangs loses no other.

This process never opens the device: only one at a time can have a TPU.
"""

import dataclasses
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from samesay.lab.chip import worker
from samesay.lab.chip.cases import Figures, Result, Setting
from samesay.lab.chip.worker import Order


@dataclasses.dataclass(frozen=True)
class Section:
    name: str
    cases: str  # "module:function", of a function from a `Setting` to `Cases`
    share: float  # of the time, beside the other sections'
    timed: bool = False  # so nothing may run beside it
    kernels: str | None = None  # for SAMESAY_KERNELS


DEVICE = Section("device", "samesay.lab.chip.speed:device", 1, timed=True)
SECTIONS = [  # in the order of running, after DEVICE
    Section("kernels", "samesay.lab.chip.correctness:kernels", 3),
    Section("promise", "samesay.lab.chip.correctness:promise", 4),
    Section("xla-promise", "samesay.lab.chip.correctness:promise", 6, kernels="xla"),
    Section("engine", "samesay.lab.chip.speed:engine", 8, timed=True),
    Section("xla-engine", "samesay.lab.chip.speed:engine", 5, timed=True, kernels="xla"),
    Section("kernel-speed", "samesay.lab.chip.speed:kernels", 3, timed=True),
]
_PATIENCE = 0.5  # the share of a timed section's time that one case may take


class Supervisor:
    """Runs sections in worker processes, and calls `report` with the results so far as each case ends."""

    def __init__(self, shapes: Sequence[str], report: Callable[[Sequence[Result]], object]) -> None:
        self.results: list[Result] = []
        self._shapes, self._report = shapes, report
        self._workers: list[subprocess.Popen[str]] = []
        self._lock, self._stopped = threading.Lock(), False

    def run(self, sections: Sequence[Section], seconds: float) -> None:
        """Runs the sections in turn. Time that one leaves over goes to the later ones."""
        end = time.monotonic() + seconds
        self._side_by_side([DEVICE], seconds / 2)
        if not self._device():
            return
        groups = [[section] for section in sections]
        if self._device().get("platform") == "gpu":  # the one kind of device that has room for several processes
            runs = itertools.groupby(sections, lambda section: section.name if section.timed else None)
            groups = [list(run) for _, run in runs]
        shares = [sum(section.share for section in group) for group in groups]
        for index, group in enumerate(groups):
            self._side_by_side(group, (end - time.monotonic()) * shares[index] / sum(shares[index:]))

    def run_section(self, section: Section, seconds: float, patience: float) -> None:
        """Gives each case at most `patience` seconds. If a worker dies in one, another goes on with the rest.

        If it dies in several cases at once, they run again one at a time, and only the one at fault is blamed.
        """
        deadline, singly = time.monotonic() + seconds, section.timed
        while True:
            done = [result.name for result in self.results if result.section == section.name]
            order = Order(section.name, section.cases, Setting(self._shapes, self._device()), done, singly)
            unfinished, cause = self._watch(self._start(section, order), deadline, patience)
            if cause is None:
                return
            late = time.monotonic() >= deadline
            idle = not unfinished and len(done) == sum(result.section == section.name for result in self.results)
            for name in [*(unfinished if late or singly else []), *([worker.REST] if late or idle else [])]:
                self._add(Result(section.name, name, "FAILED", {"error": cause}))
            if late or idle:
                return
            singly = True

    def _side_by_side(self, group: Sequence[Section], seconds: float) -> None:
        patience = seconds * (_PATIENCE if group[0].timed else 1)
        with ThreadPoolExecutor(len(group)) as pool:
            try:
                for running in [pool.submit(self.run_section, section, seconds, patience) for section in group]:
                    running.result()
            except BaseException:  # Ctrl-C, above all
                with self._lock:
                    self._stopped = True
                    for process in self._workers:
                        process.kill()
                raise

    def _start(self, section: Section, order: Order) -> subprocess.Popen[str]:
        """The worker imports from the same places as this process, and takes only the memory that it needs."""
        command = [sys.executable, "-P", "-m", worker.__name__, json.dumps(dataclasses.asdict(order))]
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        environment |= {"SAMESAY_KERNELS": section.kernels} if section.kernels else {}
        with self._lock:
            if self._stopped:
                raise InterruptedError
            self._workers.append(
                subprocess.Popen(
                    command, stdout=subprocess.PIPE, text=True, errors="replace", env=os.environ | environment
                )
            )
            return self._workers[-1]

    def _watch(self, process: subprocess.Popen[str], deadline: float, patience: float) -> tuple[list[str], str | None]:
        """The cases that a worker began and did not end, and why it stopped, unless it had done them all."""
        unfinished: list[str] = []
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        def alarm(seconds: float) -> threading.Timer:
            (timer := threading.Timer(min(seconds, deadline - time.monotonic()), expire)).start()
            return timer

        timer = alarm(threading.TIMEOUT_MAX)
        try:
            with process:
                for message in filter(None, map(worker.heard, process.stdout or ())):
                    if isinstance(message, Result):
                        unfinished = [name for name in unfinished if name != message.name]
                        self._add(message)
                    else:
                        unfinished.append(message)
                    timer.cancel()
                    timer = alarm(patience if unfinished else threading.TIMEOUT_MAX)
        finally:
            timer.cancel()
        if process.returncode == 0 and not unfinished:
            return [], None
        ended = f"its process ended with status {process.returncode}"
        return unfinished, "its time ran out; raise --seconds" if expired.is_set() else ended

    def _add(self, result: Result) -> None:
        with self._lock:
            if not self._stopped:
                self.results.append(result)
                self._report(self.results)

    def _device(self) -> Figures:
        found = (result for result in self.results if (result.section, result.status) == (DEVICE.name, "ok"))
        return {name: value for result in found for name, value in result.figures.items()}
