"""Checks each kernel against the reference, runs the promise's cases, and measures speed. Exits with 1 if any failed.

Each section runs in a process of its own, so a case that crashes the device or hangs takes no other with it.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

VERSION = 1
MARK = "case: "

# In the order of running, with each one's share of the time. Those in one group measure nothing, and run side by side.
GROUPS = [
    (["device"], 1),
    (["kernels", "promise"], 10),
    (["engine"], 8),
    (["kernel-speed"], 3),
    (["transformers"], 2),
]


class Report:
    """Is written out whole after every case."""

    def __init__(self, path: Path) -> None:
        self.cases: list[dict[str, Any]] = []
        self._path, self._start, self._lock = path, time.monotonic(), threading.Lock()

    def add(self, case: dict[str, Any]) -> None:
        with self._lock:
            self.cases.append(case)
            whole = {"version": VERSION, "seconds": round(time.monotonic() - self._start), "cases": self.cases}
            (unfinished := self._path.with_name(f"{self._path.name}.new")).write_text(json.dumps(whole, indent=1))
            unfinished.replace(self._path)
            details = ", ".join(f"{name} {_shown(value)}" for name, value in case["figures"].items())
            print(f"{case['status']:8}{case['section']}: {case['name']}: {details}", flush=True)

    def figure(self, section: str, name: str, figure: str) -> Any:
        found = (case for case in self.cases if (case["section"], case["name"]) == (section, name))
        return next(found, {"figures": {}})["figures"].get(figure)


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def run_section(section: str, report: Report, options: argparse.Namespace, deadline: float) -> None:
    """A worker says when it begins a case. If it dies there, another goes on with the rest.

    If it dies in several cases at once, they run again one at a time, and only the one at fault is blamed.
    """
    done: list[str] = []
    singly = False
    while True:
        order = {"section": section, "toy": options.toy, "skip": done, "singly": singly, "device": report.cases[:1]}
        command = [sys.executable, "-m", "scripts.accelerator.worker", json.dumps(order)]
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        unfinished: list[str] = []
        before = len(done)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as worker:
            (timer := threading.Timer(max(0, deadline - time.monotonic()), worker.kill)).start()
            for line in worker.stdout or ():
                if line.startswith(MARK) and "status" in (case := json.loads(line.removeprefix(MARK))):
                    report.add({"section": section} | case)
                    unfinished.remove(case["name"])
                    done.append(case["name"])
                elif line.startswith(MARK):
                    unfinished.append(case["name"])
        timer.cancel()
        if worker.returncode == 0:
            return
        late = time.monotonic() >= deadline
        stuck = late or (len(done) == before and not unfinished)
        cause = "its time ran out" if late else f"its process ended with status {worker.returncode}"
        for name in [*(unfinished if late or singly else []), *(["the rest"] if stuck else [])]:
            report.add({"section": section, "name": name, "status": "FAILED", "figures": {"error": cause}})
            done.append(name)
        if stuck:
            return
        singly = True


def add_ratios(report: Report, model: str) -> None:
    """The headline: one stream, beside our own bfloat16."""

    def rate(section: str, name: str) -> float | None:
        return report.figure(section, f"{model} {name}", "decode tokens/s")

    rivals = {name: rate("engine", name) for name in ("int8", "int4", "bfloat16, not invariant")}
    rivals["transformers"] = rate("transformers", "bfloat16")
    if ours := rate("engine", "bfloat16"):
        figures = {name: theirs / ours for name, theirs in rivals.items() if theirs}
        report.add(
            {"section": "summary", "name": f"{model} decoding, over bfloat16's", "status": "ok", "figures": figures}
        )


def main() -> int:
    sections = [section for group, _ in GROUPS[1:] for section in group]
    parser = argparse.ArgumentParser(prog="scripts/accelerator-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "."), "accelerator-check.json"))
    parser.add_argument("--only", nargs="+", choices=sections, default=sections, help="the sections to run")
    parser.add_argument("--seconds", type=float, default=470, help="for all of it (default: %(default)s)")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to try this script without an accelerator")
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    report, end = Report(options.out), time.monotonic() + options.seconds
    groups = [([s for s in group if s in ("device", *options.only)], share) for group, share in GROUPS]
    groups = [(group, share) for group, share in groups if group]
    for index, (group, share) in enumerate(groups):
        left = end - time.monotonic()
        deadline = time.monotonic() + left * (share / sum(share for _, share in groups[index:]) if index else 0.5)
        # Only one process can have a TPU at a time.
        with ThreadPoolExecutor(1 if report.figure("device", "ceilings", "platform") == "tpu" else len(group)) as pool:
            for running in [pool.submit(run_section, section, report, options, deadline) for section in group]:
                running.result()
    add_ratios(report, "toy" if options.toy else "8B")
    failed = [case for case in report.cases if case["status"] == "FAILED"]
    print(f"\n{len(report.cases)} cases, of which {len(failed)} failed. The figures are in {options.out}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
