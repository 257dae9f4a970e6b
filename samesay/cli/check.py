"""Test on this hardware that a reply's bits do not depend on its circumstances, and with --speed how fast it is."""

import argparse
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator

from samesay.cli import flags, models, speed, terminal
from samesay.errors import InputError
from samesay.kernels.cpu.bindings import Native
from samesay.kernels.cpu.library import default_threads
from samesay.lab.promise import Finding, Trial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, help="picks the prompts and settings (default: 0)")
    flags.add_model(parser)
    flags.add_draft(parser)
    speed.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    for name, value in vars(options).items():
        if value is None or name in ("command", "speed") or (name in speed.FLAGS) == options.speed:
            continue
        flag = flags.flag_of(f"no_{name}" if value is False else name)
        if options.speed:
            raise InputError(f"{flag} cannot be used with --speed, which makes models of its own; see --shape")
        raise InputError(f"{flag} does nothing without --speed")
    return speed.run(options) if options.speed else _check_model(options)


def _check_model(options: argparse.Namespace) -> int:
    pretrained, draft = models.load_with_draft(options)
    trial = Trial(pretrained, options.seed or 0, options.kv_quant)
    terminal.stop_progress()
    model, setup = trial.reply.record["model"], trial.reply.record["setup"]
    weights = f"{model['quant'] or model['dtype']} weights, {model['kv_quant'] or model['dtype']} cache"
    devices = f"{setup['mesh']} x {setup['device']}" if "mesh" in setup else setup["device"]
    kernels = f"{setup['kernels']} kernels{'' if setup.get('invariant', True) else ', not invariant,'} on {devices}"
    terminal.show(f"{flags.model_name(options)}, {weights}, {kernels}, JAX {setup['jax']}")
    print(f"\n{'the same reply as alone and cold':34}{'result':12}evidence")
    findings = trial.findings()
    if draft:
        findings = itertools.chain(findings, trial.drafted_by(draft, options.draft_tokens))
    if setup["device"] == "cpu":  # a second process cannot open an accelerator that this one holds
        findings = itertools.chain(findings, _elsewhere(options, trial, isinstance(pretrained.model.kernels, Native)))
    held = []
    for finding in findings:
        result = "held" if finding.held else "not shown" if finding.same else "BROKEN"
        terminal.show(f"{finding.case:34}{result:12}{finding.evidence}")
        held.append(finding.held)
    print(f"\n{sum(held)} of {len(held)} cases held.")
    return 0 if all(held) else 1


def _elsewhere(options: argparse.Namespace, trial: Trial, threaded: bool) -> Iterator[Finding]:
    """Replays the record through this command, in new processes."""
    command = [sys.executable, "-m", "samesay", "replay", "-", "--json", f"--max-context={trial.context}"]
    command += [
        f"--model={flags.model_name(options)}",
        *([f"--revision={options.revision}"] if options.revision else []),
    ]
    cases: dict[str, dict[str, str]] = {"in a new process": {}}
    if threaded:
        other = 1 if default_threads() > 1 else 2
        cases[f"on {other} thread{'s' * (other > 1)}, not {default_threads()}"] = {"SAMESAY_THREADS": str(other)}
    for case, environment in cases.items():
        record = trial.reply.record
        done = subprocess.run(
            command, input=json.dumps(record), env=os.environ | environment, capture_output=True, text=True, check=False
        )
        same = done.returncode == 0 and json.loads(done.stdout)["record"] == record
        yield Finding(case, same, True, "replayed from its record" if same else done.stderr.strip().rpartition("\n")[2])
