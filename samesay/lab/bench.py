"""Finds or loads the engine that a record needs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from samesay.errors import Error, InputError, ReplayError
from samesay.lab.differences import FORMATS
from samesay.model import Adapter
from samesay.serving.engine import Engine, core_of, load
from samesay.serving.outputs.records import differences

Source = str | os.PathLike[str]
Model = Engine | Source | tuple[Source, str | None]  # the last has a revision


class Bench:
    """The engines on which records can be run. It keeps one model of its own loaded at a time."""

    def __init__(self, models: Sequence[Model], adapters: Sequence[Source]) -> None:
        if isinstance(models, str) or not isinstance(models, Sequence):
            raise InputError(f"models must be a list of engines, hub names or folders, but is {models!r:.80}")
        self._given = [model for model in models if isinstance(model, Engine)]
        self._sources = [x if isinstance(x, tuple) else (x, None) for x in models if not isinstance(x, Engine)]
        self._adapters = list(map(Adapter.load, adapters))
        self._own: Engine | None = None
        self._known: dict[object, str] = {}  # each source's weights, once it has been loaded

    def engine_for(self, model: Mapping[str, Any]) -> tuple[Engine, str | None]:
        """The engine for a record's model, and its adapter's name there. Raises ReplayError if there is none."""
        wanted = {name: value for name, value in model.items() if name != "adapter"}
        engine = next((x for x in (*self._given, self._own) if x and not _differences(x, wanted)), None)
        engine = engine or self._loaded(wanted)
        if (adapter := model.get("adapter")) is None:
            return engine, None
        if engine is self._own and (found := next((x for x in self._adapters if x.fingerprint() == adapter), None)):
            engine.load_adapter(adapter, found)
        for name, fingerprint in core_of(engine).weights.adapters.items():
            if fingerprint == adapter:
                return engine, name
        raise ReplayError(f"the adapter {adapter} is not at hand")

    def close(self) -> None:
        if self._own:
            self._own.close()
        self._own = None

    def _loaded(self, wanted: Mapping[str, Any]) -> Engine:
        reason = _differences(self._given[0], wanted) if self._given else "no model was given"
        formats: dict[str, Any] = {name: wanted.get(name) for name in FORMATS if name != "recipe"}
        for source, revision in dict.fromkeys(self._sources):
            if self._known.get((source, revision), wanted.get("weights")) != wanted.get("weights"):
                reason = f"{source} has other weights"
                continue
            self.close()
            try:
                self._own = load(source, revision=revision, **formats)
            except Error as error:
                reason = str(error)
                continue
            self._known[source, revision] = core_of(self._own).weights.origin.model["weights"]
            if not (reason := _differences(self._own, wanted)):
                return self._own
        raise ReplayError(f"its model is not at hand: {reason}")


def _differences(engine: Engine, wanted: Mapping[str, Any]) -> str:
    return differences(wanted, core_of(engine).weights.origin.model)
