"""Why two replies differ."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from samesay import json_text
from samesay.decode.sampling import Sampling
from samesay.errors import InputError, ReplayError
from samesay.lab.bench import Bench, Model, Source
from samesay.lab.differences import Change, Recipe, changes, common_length, noted, recipes
from samesay.lab.stages import Moment
from samesay.lab.wording import token_texts
from samesay.model.checkpoints.fingerprints import unrounded_part
from samesay.serving.engine import Engine, core_of
from samesay.serving.outputs import setups
from samesay.serving.outputs.records import Record
from samesay.serving.outputs.replies import Reply


@dataclasses.dataclass(frozen=True, kw_only=True)
class Difference:
    """One thing that the records do not have in common, and what became of the first reply when given it alone.

    Attributes:
        kind: "seed", "settings", "system prompt", "template", "history", "prompt", "tools", "truncation", "weights",
            "quantisation", "context", "adapter", "backend" or "versions".
        effect: "gives the second", "changes tokens", "changes logprobs" or "none". None if it was not tried.
        position: The index of the first token that it changed.
        untried: The reason why it was not tried.
    """

    kind: str
    detail: str
    effect: str | None = None
    position: int | None = None
    untried: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Side:
    """One of the replies, and its draw where the two part. What could not be found out is None.

    Attributes:
        reproduced: Whether running its record here gave its bits.
        token, text: What it drew there. None if it had ended.
        probability, rival_probability: The model's own, for that token and for the other reply's.
        margin: The nats by which its token won over the other's, noise included. Infinite if that was ruled out.
    """

    tokens: list[int] | None
    logprobs: list[float] | None
    reproduced: bool | None
    token: int | None = None
    text: str | None = None
    probability: float | None = None
    rival_probability: float | None = None
    margin: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explanation:
    """What `explain` found.

    Attributes:
        same: Whether the replies have the same tokens and logprob bits.
        position: The index of the first token at which they part, if that is known and they do.
        shared: The text before it.
        causes: The kinds of difference that the verdict names.
        notes: What stood in the way, and how the set-ups differ in what does not decide the bits.
    """

    same: bool
    differences: list[Difference]
    position: int | None
    shared: str | None
    sides: tuple[Side, Side]
    causes: list[str]
    verdict: str
    notes: list[str]


class _Said(NamedTuple):
    record: Record
    tokens: list[int] | None
    logprobs: list[float] | None


def explain(a: Any, b: Any, models: Sequence[Model] = (), *, adapters: Sequence[Source] = ()) -> Explanation:
    """Compares two replies or records. With the `models` to run them, it also tries each difference alone.

    A model is an engine, or a hub name or folder to load in whichever number formats are needed. `adapters` are for
    those that it loads.
    """
    said = _read(a), _read(b)
    with contextlib.closing(Bench(models, adapters)) as bench:
        return _Inquiry(said, bench).explanation()


class _Inquiry:
    def __init__(self, said: tuple[_Said, _Said], bench: Bench) -> None:
        self._bench, self._records = bench, (said[0].record, said[1].record)
        self._recipes, self._notes = recipes(*self._records), list[str]()
        self._decode: Any = None
        self._reruns = [self._rerun(index) for index in range(2)]
        if len({unrounded_part(x.origin.model.get("weights")) is None for x in self._records}) > 1:
            self._records = self._renamed(self._records[0]), self._renamed(self._records[1])
            self._recipes = recipes(*self._records)
        if aside := noted(*self._records):
            self._notes.append(f"Noted, but not a cause in itself: {aside}.")
        self._sides = [_side(*pair) for pair in zip(said, self._reruns, strict=True)]
        self._alike = len({x.origin.model.get("tokenizer") for x in self._records}) == 1

    def explanation(self) -> Explanation:
        first, second = (side.tokens for side in self._sides)
        known = self._alike and first is not None and second is not None
        position = common_length(first, second) if known and first != second else None
        outcomes = [record.outcome for record in self._records]
        same = None not in outcomes and outcomes[0] == outcomes[1]
        sides = self._sides if position is None else [self._at(position, index) for index in (1, 0)][::-1]
        listed = list(changes(*self._records, self._decode, self._bench.converted))
        found = [Difference(kind=x.kind, detail=x.detail) if same else self._tried(x) for x in listed]
        causes, verdict = self._sameness() if same else self._verdict(found)
        return Explanation(
            same=same,
            differences=found,
            position=position,
            shared=self._decode(first[:position]) if self._decode and first and position is not None else None,
            sides=(sides[0], sides[1]),
            causes=list(dict.fromkeys(causes)),
            verdict=verdict,
            notes=self._notes,
        )

    def _renamed(self, record: Record) -> Record:
        origin = dataclasses.replace(record.origin, model=self._bench.renamed(record.origin.model))
        return dataclasses.replace(record, origin=origin)

    def _sameness(self) -> tuple[list[str], str]:
        first, second = (recipe.settings for recipe in self._recipes)
        cutting = [name for name in ("stop", "stop_tokens", "thinking_markers", "tools") if first[name] != second[name]]
        texts = {reply.text for reply in self._reruns if reply}
        if not cutting or (all(self._reruns) and len(texts) == 1):
            return [], "The replies are the same, bit for bit."
        verb = "cut" if len(texts) > 1 else "may cut"
        kinds = ["tools" if name == "tools" else "settings" for name in cutting]
        return kinds, f"The tokens and bits are the same, but the {_listed(cutting, 'and')} {verb} the text elsewhere."

    def _rerun(self, index: int) -> Reply | None:
        record, name = self._records[index], ("first", "second")[index]
        if record.outcome is None:
            self._notes.append(f"The {name} reply was cancelled or failed, so it is not whole.")
        try:
            if record.processors or record.guard:
                raise ReplayError("it needs the user's own processors or guard")
            reply = self._run(self._recipes[index])
        except (ReplayError, InputError) as error:
            self._notes.append(f"The {name} record was not run: {error}.")
            return None
        if record.outcome not in (None, reply.record["outcome"]):
            here = setups.other_arithmetic(record.origin.setup, reply.record["setup"]) or "the arithmetic is the same"
            self._notes.append(f"The {name} record gives other bits here: {here}.")
        return reply

    def _run(self, recipe: Recipe) -> Reply:
        engine, sampling = self._ready(recipe)
        self._decode = self._decode or engine.tokenizer.decode
        [reply] = engine.generate([recipe.tokens], sampling)
        if reply.record["outcome"] is None:
            raise ReplayError(reply.error or "the engine was closed")
        return reply

    def _ready(self, recipe: Recipe) -> tuple[Engine, Sampling]:
        sampling = Sampling(**recipe.settings)
        engine, adapter = self._bench.engine_for(recipe.model)
        sampling = core_of(engine).weights.origin.ending_as(recipe.model, sampling)
        return engine, dataclasses.replace(sampling, adapter=adapter)

    def _at(self, position: int, index: int) -> Side:
        side, rerun, other = self._sides[index], self._reruns[index], self._sides[1 - index].tokens or []
        if position == len(own := side.tokens or []):
            return side
        token, rival = own[position], other[position] if position < len(other) else None
        probability = math.exp(side.logprobs[position]) if side.logprobs else None
        side = dataclasses.replace(side, token=token, probability=probability)
        if rerun is None:
            return side
        engine, sampling = self._ready(self._recipes[index])
        core = core_of(engine)
        side = dataclasses.replace(side, text=token_texts(core, [token])[token])
        if rival is None or rival >= core.inputs.vocabulary or rerun.tokens[:position] != own[:position]:
            return side
        request, before = core.inputs.request(rerun.prompt_tokens, sampling), slice(position)
        moment = Moment(core, request, rerun.sample, rerun.tokens[before], rerun.sampling_logprobs[before])
        margin = None if sampling.beams else float(moment.scores[token]) - float(moment.scores[rival])
        return dataclasses.replace(side, rival_probability=math.exp(moment.stages["model"][rival]), margin=margin)

    def _tried(self, change: Change) -> Difference:
        (first, second), found = self._reruns, Difference(kind=change.kind, detail=change.detail)
        if change.made is None:
            return dataclasses.replace(found, untried="it cannot be changed here")
        settings = self._recipes[0].settings
        if change.kind == "seed" and settings["temperature"] == 0 and not settings["beams"]:
            return dataclasses.replace(found, effect="none")
        if first is None:
            return dataclasses.replace(found, untried="the first record was not run")
        try:
            reply = second if second and change.made == self._recipes[1] else self._run(change.made)
        except (ReplayError, InputError) as error:
            return dataclasses.replace(found, untried=str(error))
        position = None if reply.tokens == first.tokens else common_length(reply.tokens, first.tokens)
        tokens, outcome = (
            (second or self._sides[1]).tokens,
            second.record["outcome"] if second else self._records[1].outcome,
        )
        if reply.record["outcome"] == first.record["outcome"]:
            effect = "none"
        elif reply.record["outcome"] == outcome or (position is not None and reply.tokens == tokens):
            effect = "gives the second"
        else:
            effect = "changes logprobs" if position is None else "changes tokens"
        return dataclasses.replace(found, effect=effect, position=position)

    def _verdict(self, found: list[Difference]) -> tuple[list[str], str]:
        def kinds(*effects: str | None) -> list[str]:
            return list(dict.fromkeys(x.kind for x in found if x.effect in effects))

        first, second = self._reruns
        setup = [x.kind for x in found if x.kind in ("backend", "versions")]
        if not found:
            return [], self._unexplained()
        if first and second and first.record["outcome"] == second.record["outcome"]:
            if setup:
                return setup, f"The cause is the {_listed(setup, 'or')}: on this machine both give the same reply."
            return [], self._unexplained()
        if causes := kinds("gives the second"):
            each = "each of them" if len(causes) > 1 else "it"
            return (
                causes,
                f"The cause is the {_listed(causes, 'or')}: {each} alone turns the first reply into the second.",
            )
        if causes := kinds("changes tokens") or (kinds("changes logprobs") if not kinds(None) else []):
            rest = " Some differences could not be tried alone." if kinds(None) else ""
            return (
                causes,
                f"No one change gives the second reply. The first is changed by the {_listed(causes, 'and')}.{rest}",
            )
        if causes := kinds(None):
            why = (
                "nothing else differs"
                if len(causes) == len(kinds(None, "none", "changes logprobs"))
                else "the rest leave its tokens alone"
            )
            return causes, f"The cause lies in the {_listed(causes, 'or')}: {why}."
        causes = kinds("none")
        return causes, f"No difference changes the reply by itself, so it takes the {_listed(causes, 'and')} together."

    def _unexplained(self) -> str:
        if any(record.outcome is None for record in self._records):
            return "Nothing in the records accounts for it, but a reply was cancelled or failed."
        if any(record.processors or record.guard for record in self._records):
            return "Nothing in the records accounts for it, so a processor or guard has changed or is not pure."
        if any(record.origin.setup.get("invariant") is False for record in self._records):
            return "With invariant=False, a reply depends on the batch that it was in."
        if setups.is_undefined(setup := self._records[0].origin.setup):
            maker = f"samesay {setup.get('samesay')} with JAX {setup.get('jax')}"
            return f"Nothing in the records accounts for it, and only {maker}, which made them, can check them."
        return "Nothing in the records accounts for it, so one was edited or samesay has a fault."


def _listed(words: list[str], joint: str) -> str:
    return f" {joint} the ".join(words)


def _side(said: _Said, rerun: Reply | None) -> Side:
    """One reply's tokens and logprobs, from its rerun if that gave its bits, and otherwise as far as they are known."""
    reproduced = (
        None if rerun is None or said.record.outcome is None else rerun.record["outcome"] == said.record.outcome
    )
    if rerun and reproduced:
        return Side(tokens=rerun.tokens, logprobs=rerun.logprobs, reproduced=True)
    return Side(tokens=said.tokens, logprobs=said.logprobs, reproduced=reproduced)


def _read(given: Any) -> _Said:
    """The record, tokens and logprobs in a Reply, a record, or a reply's JSON."""
    fields = vars(given) if isinstance(given, Reply) else given
    if isinstance(fields, str | bytes):
        fields = json_text.loads(fields, "the record")
    if not isinstance(fields, Mapping) or "record" not in fields:
        return _Said(Record.from_json(fields), None, None)
    tokens, logprobs = fields.get("tokens"), fields.get("logprobs")
    whole = _all_of(int, tokens) and _all_of(int | float, logprobs) and len(tokens or ()) == len(logprobs or ())
    return _Said(Record.from_json(fields["record"]), *((tokens, logprobs) if whole else (None, None)))


def _all_of(kind: Any, values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)
