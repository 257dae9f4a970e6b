"""Finds or loads the engine that a record needs."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from samesay.errors import Error, InputError, ReplayError
from samesay.lab.differences import ROUNDING
from samesay.model import Adapter
from samesay.serving.engine import Engine, core_of, load
from samesay.serving.outputs.records import Origin

Source = str | os.PathLike[str]
Model = Engine | Source | tuple[Source, str | None]  # the last has a revision
_Named = tuple[Source, str | None]


class Bench:
    """The engines on which records can be run. It keeps one model of its own loaded at a time."""

    def __init__(self, models: Sequence[Model], adapters: Sequence[Source]) -> None:
        if isinstance(models, str) or not isinstance(models, Sequence):
            raise InputError(f"models must be a list of engines, hub names or folders, but is {models!r:.80}")
        self._given = [model for model in models if isinstance(model, Engine)]
        self._sources = [x if isinstance(x, tuple) else (x, None) for x in models if not isinstance(x, Engine)]
        self._adapters = list(map(Adapter.load, adapters))
        self._own: Engine | None = None
        self._known: dict[object, Origin] = {}  # what each source has given, in each format that it was loaded in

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

    def renamed(self, model: Mapping[str, Any]) -> Mapping[str, Any]:
        """A record's model, with the name that its weights have today if they have been found."""
        origins = [*map(_origin, self._given), *self._known.values()]
        return next((x.recognised(model) for x in origins if _holds(x, model)), model)

    def converted(self, model: Mapping[str, Any], like: Mapping[str, Any]) -> str | None:
        """The name that a record's weights get in the formats of another. None if no source here can tell."""
        for source in dict.fromkeys(self._sources):
            with contextlib.suppress(Error):
                if _holds(self._seen(source, model), model):
                    made = self._seen(source, like).model
                    if all(made[name] == like.get(name) for name in ROUNDING):
                        return made["weights"]
        return None

    def close(self) -> None:
        if self._own:
            self._own.close()
        self._own = None

    def _loaded(self, wanted: Mapping[str, Any]) -> Engine:
        reason = _differences(self._given[0], wanted) if self._given else "no model was given"
        for source in dict.fromkeys(self._sources):
            if (known := self._known.get(_key(source, wanted))) and not _holds(known, wanted):
                reason = f"{source[0]} has other weights"
                continue
            try:
                engine = self._load(source, wanted)
            except Error as error:
                reason = str(error)
                continue
            if not (reason := _differences(engine, wanted)):
                return engine
        raise ReplayError(f"its model is not at hand: {reason}")

    def _seen(self, source: _Named, like: Mapping[str, Any]) -> Origin:
        return self._known.get(_key(source, like)) or _origin(self._load(source, like))

    def _load(self, source: _Named, like: Mapping[str, Any]) -> Engine:
        self.close()
        formats: dict[str, Any] = {name: like.get(name) for name in ("dtype", "quant", "kv_quant")}
        self._own = load(source[0], revision=source[1], max_context=like.get("longrope_context"), **formats)
        self._known[_key(source, like)] = _origin(self._own)
        return self._own


def _key(source: _Named, like: Mapping[str, Any]) -> object:
    return source, *(str(like.get(name)) for name in ("dtype", "quant", "longrope_context"))


def _origin(engine: Engine) -> Origin:
    return core_of(engine).weights.origin


def _holds(origin: Origin, model: Mapping[str, Any]) -> bool:
    return origin.recognised(model).get("weights") == origin.model["weights"]


def _differences(engine: Engine, wanted: Mapping[str, Any]) -> str:
    return _origin(engine).other_model(wanted)
