"""What is behind every front door: the library's `Engine`, the gRPC server and batch jobs."""

import dataclasses
import hashlib
import itertools
import json
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import jax

from samesay.decode.keys import new_seed
from samesay.errors import EngineError
from samesay.model import Pretrained
from samesay.model.sharding import first_device
from samesay.serving.beams import Search
from samesay.serving.draft_loading import check_fit
from samesay.serving.drafters import Drafter, SmallModel
from samesay.serving.handoff import Answer, Outlet, Wake
from samesay.serving.hosts import Description, Hosts, Lockstep, Peers, Relay
from samesay.serving.jobs import Generation, Job, Scoring
from samesay.serving.limits import Limits, Wishes
from samesay.serving.memory import spare_bytes
from samesay.serving.pipeline import Pipeline
from samesay.serving.records import Origin
from samesay.serving.requests import Door, Request
from samesay.serving.runner import Runner
from samesay.serving.scheduler import Scheduler
from samesay.serving.speculator import Speculator
from samesay.serving.transcript import Destination
from samesay.serving.worker import Worker

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Call(Generic[Result]):
    """Prompts that start together and are cancelled together."""

    number: int
    results: list[Result]  # where each one's will be
    jobs: list[Job]
    describe: Description

    @property
    def ended(self) -> bool:
        return all(job.ended for first in self.jobs for job in first.relatives())

    def check(self) -> None:
        """Raises if a reply was cut short by the engine, so that the same request might yet succeed."""
        if fault := next((job.fault for first in self.jobs for job in first.relatives() if job.fault), None):
            raise EngineError(fault)


class Core:
    """Any thread may call it. Only `follow` waits.

    On a mesh of several processes, all make the same calls; or if it is `led`, the first does and the others `follow`.
    """

    def __init__(
        self,
        pretrained: Pretrained,
        wishes: Wishes,
        kv_quant: str | None = None,
        draft: Pretrained | Drafter | None = None,
        *,
        led: bool = False,
    ) -> None:
        model, self.origin = pretrained.model, Origin.of(pretrained, kv_quant)
        if isinstance(draft, Pretrained):
            check_fit(draft, pretrained)
        hosts = None
        peers: Peers | None = None
        self.is_follower = False
        if model.mesh is not None and model.mesh.is_multi_process:
            drafter = (draft.fingerprint, draft.recipe) if isinstance(draft, Pretrained) else type(draft)
            hosts = Hosts(model.mesh, (self.origin, wishes, drafter, led))
            self.is_follower = led and jax.process_index() > 0
            peers = Relay(hosts, self._imitate if self.is_follower else None) if led else Lockstep(hosts)
        limits = _limits(pretrained, wishes, kv_quant, draft, hosts)
        seeds = hosts.new_seed if hosts else new_seed
        self.door = Door(pretrained.tokenizer, model.config.vocabulary, pretrained.end_tokens, limits, seeds)

        if isinstance(draft, Pretrained):
            draft = SmallModel(draft.model, model, limits, kv_quant)
        speculator = None if draft is None else Speculator(draft, wishes.draft_tokens, hosts.firsts if hosts else list)
        overlap = first_device(model.mesh).platform != "cpu" if wishes.overlap is None else wishes.overlap
        pipeline = Pipeline(Runner(model, limits, kv_quant), Scheduler(limits), speculator, overlap=overlap)
        self._numbers = itertools.count()
        self._imitated: OrderedDict[int, Call[Any]] = OrderedDict()  # by the leader's numbers
        self.worker = Worker(pipeline, peers)
        self.worker.start()
        weakref.finalize(self, self.worker.close_whatever_happens)  # this also runs at exit

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides a reply, beside its request. A record needs less, since its prompt is already tokens."""
        own = {"chat_template": self.door.tokenizer.chat_fingerprint, "max_context": self.door.limits.max_context}
        return json.loads(json.dumps({**self.origin.model, **self.origin.setup, **own}))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:32]

    def generation(
        self, requests: Sequence[Request], *, streamed: bool = False, wake: Wake | None = None
    ) -> Call[Outlet]:
        outlets = [Outlet(request.sampling.n, streamed=streamed, wake=wake) for request in requests]
        jobs = [job for pair in zip(requests, outlets, strict=True) for job in self._jobs(*pair)]
        number = next(self._numbers)
        return Call(number, outlets, jobs, lambda: ["generate", number, [request.describe() for request in requests]])

    def scoring(
        self, prompts: Sequence[Sequence[int]], kv_budget: int | None, wake: Wake | None = None
    ) -> Call[Answer[list[float]]]:
        answers: list[Answer[list[float]]] = [Answer(wake) for _ in prompts]
        jobs: list[Job] = []
        for tokens, answer in zip(prompts, answers, strict=True):
            if len(tokens) > 1:
                jobs.append(Scoring(tokens, self._family(), kv_budget, answer))
            else:
                answer.set([])
        number = next(self._numbers)
        return Call(number, answers, jobs, lambda: ["score", number, prompts, kv_budget])

    def start(self, call: Call[Any]) -> None:
        self.worker.add(call.jobs, call.describe)

    def cancel(self, call: Call[Any]) -> None:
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
            case "generate", number, requests:
                self.start(calls.setdefault(number, self.generation([Request.described(*x) for x in requests])))
            case "score", number, prompts, kv_budget:
                self.start(calls.setdefault(number, self.scoring(prompts, kv_budget)))
            case "cancel", number:
                self.cancel(calls.get(number) or self.generation([]))
            case _:
                getattr(self.worker, command[0])()

    def _jobs(self, request: Request, outlet: Outlet) -> Sequence[Job]:
        sampling, destination = request.sampling, Destination(request, outlet, self.door.tokenizer, self.origin)
        family = self._family()
        if sampling.beams:
            return Search(destination, family).beams
        return [Generation(destination, sampling.first_sample + i, family) for i in range(sampling.n)]

    def _family(self) -> bytes:
        """Without the prefix cache, only the samples of one request share pages."""
        return bytes(20) if self.door.limits.prefix_cache else secrets.token_bytes(20)


def _limits(pretrained: Pretrained, wishes: Wishes, kv_quant: str | None, draft: object, hosts: Hosts | None) -> Limits:
    model, spare = pretrained.model, None
    bytes_per_token = model.cache_bytes_per_token(kv_quant, wishes.page_size)
    if wishes.owns_device and wishes.num_pages is None:
        spare = spare_bytes(model)
        spare = min(hosts.numbers(spare)()) if hosts else spare
        if isinstance(draft, Pretrained):
            bytes_per_token += draft.model.cache_bytes_per_token(kv_quant, wishes.page_size)
    return wishes.complete(model.config.context, bytes_per_token, spare)
