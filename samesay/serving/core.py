"""What is behind every front door: the library's `Engine`, the gRPC server and batch jobs."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from samesay.decode.keys import new_seed
from samesay.errors import EngineError
from samesay.model import Adapter, Pretrained
from samesay.model.sharding import first_device
from samesay.serving.beams import Search
from samesay.serving.draft_loading import check_fit
from samesay.serving.drafters import Drafter, SmallModel
from samesay.serving.guarding import Watch
from samesay.serving.handoff import Answer, Outlet, Wake
from samesay.serving.hosts import Description, Hosts, Lockstep, Peers, Relay
from samesay.serving.jobs import Generation, Job, Peek, Scoring
from samesay.serving.limits import Wishes
from samesay.serving.loadout import Choice, Loadout
from samesay.serving.pipeline import Pipeline
from samesay.serving.records import llguidance_version
from samesay.serving.requests import Door, Request
from samesay.serving.runner import Runner
from samesay.serving.scheduler import Scheduler
from samesay.serving.sizing import limits_for
from samesay.serving.speculator import Speculator
from samesay.serving.steering.course import Compiler
from samesay.serving.transcript import Destination
from samesay.serving.worker import Worker

Result = TypeVar("Result")


@dataclasses.dataclass
class Call(Generic[Result]):
    """Prompts that start together and are cancelled together."""

    number: int
    results: list[Result]  # where each one's will be
    jobs: list[Job]
    describe: Description
    loadout: Loadout | None  # until it starts: a handle must not keep old weights alive
    watch: Watch | None = None

    @property
    def ended(self) -> bool:
        return all(job.ended for first in self.jobs for job in first.relatives())

    def check(self) -> None:
        """Raises if a reply was cut short by the engine, so that the same request might yet succeed."""
        if fault := next((job.fault for first in self.jobs for job in first.relatives() if job.fault), None):
            raise EngineError(fault)


class Core:
    """Any thread may call it. Only `logits`, `follow` and `close` wait for the engine's.

    On a mesh of several processes, all make the same calls; or if it is `led`, the first does and the others `follow`.
    """

    def __init__(
        self,
        pretrained: Pretrained,
        wishes: Wishes,
        kv_quant: str | None = None,
        draft: Pretrained | Drafter | None = None,
        *,
        adapters: Mapping[str, Adapter] | None = None,
        led: bool = False,
    ) -> None:
        model, loadout = pretrained.model, Loadout(pretrained, kv_quant).with_adapters(adapters or {})
        self._loadout: Loadout | None = loadout
        self._changing = threading.Lock()
        if isinstance(draft, Pretrained):
            check_fit(draft, pretrained)
        hosts = None
        peers: Peers | None = None
        if model.mesh is not None and model.mesh.is_multi_process:
            drafter = (draft.fingerprint, draft.recipe) if isinstance(draft, Pretrained) else type(draft)
            hosts = Hosts(model.mesh, (loadout.origin, loadout.fingerprints, wishes, drafter, led))
            peers = Relay(hosts, self._imitate if jax.process_index() else None) if led else Lockstep(hosts)
        limits = limits_for(wishes, model, draft.model if isinstance(draft, Pretrained) else None, kv_quant, hosts)
        seeds = hosts.new_seed if hosts else new_seed
        tokens = pretrained.tokenizer, model.config.vocabulary, pretrained.end_tokens
        self.door, self._is_alone = Door(*tokens, limits, seeds, Compiler(*tokens)), hosts is None

        if isinstance(draft, Pretrained):
            draft = SmallModel(draft.model, model, limits, kv_quant)
        speculator = None if draft is None else Speculator(draft, wishes.draft_tokens, hosts.firsts if hosts else list)
        overlap = first_device(model.mesh).platform != "cpu" if wishes.overlap is None else wishes.overlap
        pipeline = Pipeline(Runner(model, limits, kv_quant), Scheduler(limits), speculator, overlap=overlap)
        self._numbers = itertools.count()
        self._imitated: OrderedDict[int, Call[Any]] = OrderedDict()  # by the leader's numbers
        self.worker = Worker(pipeline, loadout, peers)
        self.worker.start()
        weakref.finalize(self, self.worker.close_whatever_happens)  # this also runs at exit

    @property
    def loadout(self) -> Loadout:
        """That the next request gets."""
        if (loadout := self._loadout) is None:
            raise EngineError(self.worker.refusal or "the engine is closed")
        return loadout

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides a reply, beside its request. A record needs less, since its prompt is already tokens."""
        loadout = self.loadout
        own: dict[str, Any] = {
            "chat_template": self.door.tokenizer.chat_fingerprint,
            "llguidance": llguidance_version(),
            "max_context": self.door.limits.max_context,
        }
        own |= {f"adapter {name}": fingerprint for name, fingerprint in loadout.fingerprints.items()}
        return json.loads(json.dumps({**loadout.origin.model, **loadout.origin.setup, **own}))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:32]

    def generation(
        self,
        requests: Sequence[Request],
        *,
        streamed: bool = False,
        wake: Wake | None = None,
        loadout: Loadout | None = None,
    ) -> Call[Outlet]:
        loadout, number = loadout or self.loadout, next(self._numbers)
        outlets = [Outlet(request.sampling.n, streamed=streamed, wake=wake) for request in requests]
        watch = Watch()
        jobs = [job for pair in zip(requests, outlets, strict=True) for job in self._jobs(loadout, watch, *pair)]

        def describe() -> list[Any]:
            return ["generate", number, [request.describe() for request in requests], len(jobs)]

        return Call(number, outlets, jobs, describe, loadout, watch)

    def scoring(
        self,
        prompts: Sequence[Sequence[int]],
        kv_budget: int | None = None,
        adapter: str | None = None,
        wake: Wake | None = None,
        loadout: Loadout | None = None,
    ) -> Call[Answer[list[float]]]:
        loadout, number = loadout or self.loadout, next(self._numbers)
        answers: list[Answer[list[float]]] = [Answer(wake) for _ in prompts]
        jobs: list[Job] = []
        for tokens, answer in zip(prompts, answers, strict=True):
            choice = self._choice(loadout, adapter)
            if len(tokens) > 1:
                jobs.append(Scoring(tokens, choice.family, choice.number, kv_budget, answer))
            else:
                answer.set([])
        return Call(number, answers, jobs, lambda: ["score", number, prompts, kv_budget, adapter], loadout)

    def logits(self, tokens: list[int], kv_budget: int | None, adapter: str | None) -> np.ndarray:
        """Waits for those that follow the tokens."""
        loadout, answer = self.loadout, Answer[np.ndarray]()
        choice = self._choice(loadout, adapter)
        job = Peek(tokens, choice.family, choice.number, kv_budget, answer)
        with self.running(Call(next(self._numbers), [answer], [job], lambda: ["logits", tokens], loadout)):
            return answer.wait()

    def start(self, call: Call[Any]) -> None:
        loadout, call.loadout = call.loadout, None
        assert loadout is not None
        self.worker.add(call.jobs, loadout, call.describe)
        if call.watch:
            call.watch.start()

    @contextlib.contextmanager
    def running(self, call: Call[Any]) -> Iterator[None]:
        """Starts the call, and cancels it if the caller stops waiting: on Ctrl-C, or when a client leaves."""
        try:
            self.start(call)
            yield
        except BaseException:
            self.cancel(call)
            raise

    def change(self, changed: Callable[[Loadout], Loadout]) -> Loadout:
        """Later calls get the result, and start when those before them have ended. If this raises, nothing changes."""
        with self._changing:
            loadout = changed(self.loadout)
            self._loadout = None if self._loadout is None else loadout
        return loadout

    def close(self) -> None:
        self.worker.close()
        self._loadout = None

    def cancel(self, call: Call[Any]) -> None:
        if call.watch:
            call.watch.cancel()
        self.worker.cancel(call.jobs, lambda: ["cancel", call.number])

    def follow(self) -> None:
        """Waits until the leader closes its engine."""
        if failure := self.worker.ended.wait():
            raise EngineError(failure)

    def _imitate(self, *command: Any) -> None:
        """Gives the worker exactly one command, for one of the leader's."""
        calls = self._imitated
        while calls and next(iter(calls.values())).ended:
            calls.popitem(last=False)
        match command:
            case "generate", number, requests, _:
                self.start(calls.setdefault(number, self.generation([self.door.described(*x) for x in requests])))
            case "score", number, prompts, kv_budget, adapter:
                self.start(calls.setdefault(number, self.scoring(prompts, kv_budget, adapter)))
            case "cancel", number:
                self.cancel(calls.get(number) or self.generation([]))
            case _:
                getattr(self.worker, command[0])()

    def _jobs(self, loadout: Loadout, watch: Watch, request: Request, outlet: Outlet) -> Sequence[Job]:
        sampling, (origin, adapter, family) = request.sampling, self._choice(loadout, request.sampling.adapter)
        destination: Destination | None = Destination(request, outlet, self.door.tokenizer, origin)

        def stop(sample: int) -> None:
            """Several processes could not agree on when, so there it runs on unread. A search has already ended."""
            if self._is_alone and not sampling.beams:
                self.worker.cancel([jobs[sample - sampling.first_sample]], lambda: ["stop"])

        if destination and sampling.guard is not None:
            destination = watch.admit(destination, sampling.guard, stop)
        if destination is None:
            return []
        if sampling.beams:
            return Search(destination, family, adapter).beams
        jobs = [Generation(destination, sampling.first_sample + i, family, adapter) for i in range(sampling.n)]
        return jobs

    def _choice(self, loadout: Loadout, adapter: str | None) -> Choice:
        """Without the prefix cache, only the samples of one request share pages."""
        choice = loadout.choose(adapter)
        return choice if self.door.limits.prefix_cache else choice._replace(family=secrets.token_bytes(20))
