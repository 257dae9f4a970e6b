"""The engine core, which the library's `Engine`, the server and batch jobs all call."""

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
from jax.sharding import Mesh

from samesay import forks
from samesay.cache.budget import Budget
from samesay.decode.keys import new_seed
from samesay.decode.sampling import Sampling, as_json
from samesay.decode.steering import Steer, check_steers, steering_name
from samesay.errors import EngineError
from samesay.model import Adapter, Pretrained
from samesay.model.checkpoints.fingerprints import fingerprints
from samesay.model.parallel.replicas import replicas_of
from samesay.model.parallel.sharding import first_device
from samesay.serving.answer import Answer, Wake
from samesay.serving.config import EngineConfig
from samesay.serving.device.launcher import Replica
from samesay.serving.device.runner import Runner
from samesay.serving.execution.beams import Search
from samesay.serving.execution.executor import Executor
from samesay.serving.execution.hosts import Description, Hosts
from samesay.serving.execution.jobs import Caching, Generation, Job, Peek
from samesay.serving.execution.likelihoods import likelihood_jobs
from samesay.serving.execution.loop import StepLoop
from samesay.serving.execution.replicas import Replicas
from samesay.serving.execution.scores import Scores
from samesay.serving.execution.sizing import resolve
from samesay.serving.execution.weights import WeightsVersion
from samesay.serving.inputs.pairs import Pair
from samesay.serving.inputs.processor import InputProcessor, Request
from samesay.serving.outputs import setups
from samesay.serving.outputs.guards import Watch
from samesay.serving.outputs.outlet import Outlet
from samesay.serving.outputs.processor import OutputContext
from samesay.serving.outputs.records import llguidance_version
from samesay.serving.outputs.replies import Likelihood
from samesay.serving.speculative.drafter import Drafter
from samesay.serving.speculative.loading import Draft, check_fit
from samesay.serving.speculative.lookup import LookupFirst
from samesay.serving.speculative.models import drafter_for
from samesay.serving.speculative.speculator import Speculator
from samesay.serving.structured.state import GrammarCompiler

Result = TypeVar("Result")
# On one CPU, planning ahead pays only after a step of so few tokens that starting it is much of its time.
_SHORT_STEP = 4


@dataclasses.dataclass
class Call(Generic[Result]):
    """Prompts that start together and are cancelled together."""

    number: int
    results: list[Result]  # where each prompt's result will be
    jobs: list[Job]
    describe: Description
    weights: WeightsVersion | None  # until it starts: a handle must not keep old weights alive
    watch: Watch | None = None
    continues: bool = False  # it queues behind the call before it as if they were one, rather than share steps with it

    @property
    def ended(self) -> bool:
        return all(job.done for job in self.jobs)

    def check(self) -> None:
        """Raises if a reply was cut short by the engine, so that the same request might yet succeed."""
        if fault := next((job.fault for first in self.jobs for job in first.relatives() if job.fault), None):
            raise EngineError(fault)


class Core:
    """Turns checked requests into jobs. Any thread may call it, and only `logits`, `follow` and `close` wait.

    On a mesh of several processes, all make the same calls; or if it is `led`, the first does and the others `follow`.
    """

    def __init__(
        self,
        pretrained: Pretrained,
        config: EngineConfig,
        kv_quant: str | None = None,
        draft: Draft | None = None,
        *,
        adapters: Mapping[str, Adapter] | None = None,
        led: bool = False,
    ) -> None:
        model, weights = pretrained.model, WeightsVersion(pretrained, kv_quant).with_adapters(adapters or {})
        self._weights: WeightsVersion | None = weights
        self._changing = threading.Lock()
        if isinstance(draft, Pretrained):
            check_fit(draft, pretrained)
        given = draft.model if isinstance(draft, Pretrained) else draft
        hosts, small = None, None if isinstance(given, Drafter) else given
        if model.mesh is not None and model.mesh.is_multi_process:
            drafting = type(draft) if small is None else fingerprints(small).current
            setup = weights.origin, weights.adapters, config, drafting
            hosts = Hosts(model.mesh, setup, self._imitate if led else None)
        sizes, seeds = resolve(config, model, small, kv_quant, hosts), hosts.new_seed if hosts else new_seed
        tokens = pretrained.tokenizer, model.config.vocabulary, pretrained.end_tokens
        stream = model.config.layers, model.config.hidden
        self.inputs = InputProcessor(*tokens, sizes, seeds, GrammarCompiler(*tokens), stream)
        self._is_alone = hosts is None

        overlap = sizes.max_step_tokens * bool(config.overlap)
        if config.overlap is None:
            is_spare = first_device(model.mesh).platform != "cpu" or sizes.replicas > 1  # the host's time
            overlap = sizes.max_step_tokens if is_spare else _SHORT_STEP * (draft is None)

        def loop_on(mesh: Mesh | None) -> StepLoop:
            replica, agreed = Replica(mesh, hosts.read if hosts else np.asarray), hosts.firsts if hosts else list
            runner = Runner(model, sizes, kv_quant, replica)
            drafter = given if small is None else LookupFirst(drafter_for(small, runner, kv_quant, replica))
            speculator = Speculator(drafter, config.draft_tokens, agreed) if isinstance(drafter, Drafter) else None
            return StepLoop(runner, speculator, hosts, overlap=overlap)

        self._numbers = itertools.count()
        self._imitated: OrderedDict[int, Call[Any]] = OrderedDict()  # by the leader's numbers
        self.executor = Executor(Replicas(list(map(loop_on, replicas_of(model.mesh)))), weights, hosts)
        weakref.finalize(self, self.executor.close_whatever_happens)  # this also runs at exit

    @property
    def weights(self) -> WeightsVersion:
        """The version that the next request gets."""
        forks.check()
        if (weights := self._weights) is None:
            raise EngineError(self.executor.refusal or "the engine is closed")
        return weights

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides a reply beside its request, and what is only noted. A record needs less than this."""
        weights = self.weights
        own: dict[str, Any] = {
            "chat_template": self.inputs.tokenizer.chat_fingerprint,
            "llguidance": llguidance_version(),
            "max_context": self.inputs.config.max_context,
        }
        own |= {f"adapter {name}": fingerprint for name, fingerprint in weights.adapters.items()}
        return json.loads(json.dumps({**weights.origin.model, **weights.origin.setup, **own}))

    @property
    def fingerprint(self) -> str:
        """A hash of the part of the identity that decides a reply."""
        binding = {name: value for name, value in setups.binding(self.identity).items() if name != "recipe"}
        return hashlib.sha256(json.dumps(binding, sort_keys=True).encode()).hexdigest()[:32]

    def generation(
        self,
        requests: Sequence[Request],
        *,
        streamed: bool = False,
        wake: Wake | None = None,
        weights: WeightsVersion | None = None,
        partition: str = "",
        continues: bool = False,
    ) -> Call[Outlet]:
        weights, number = weights or self.weights, next(self._numbers)
        outlets = [Outlet(request.sampling.n, streamed=streamed, wake=wake) for request in requests]
        watch = Watch()
        jobs = [
            job for pair in zip(requests, outlets, strict=True) for job in self._jobs(weights, watch, partition, *pair)
        ]

        def describe() -> list[Any]:
            return ["generate", number, [request.describe() for request in requests], partition, continues, len(jobs)]

        return Call(number, outlets, jobs, describe, weights, watch, continues)

    def scoring(
        self,
        prompts: Sequence[Sequence[int]],
        kv_budget: int | None = None,
        adapter: str | None = None,
        *,
        wake: Wake | None = None,
        weights: WeightsVersion | None = None,
        partition: str = "",
        salt: str | None = None,
        top: int = 0,
        steer: Sequence[Steer] = (),
    ) -> Call[Answer[list[float]]]:
        """A call with a job for each prompt of two tokens or more, which also keeps the `top` most likely tokens."""
        weights, number = weights or self.weights, next(self._numbers)
        answers: list[Answer[list[float]]] = [Answer(wake) for _ in prompts]
        scores = Scores(self.inputs.config.page_size, top)
        jobs: list[Job] = []
        for tokens, answer in zip(prompts, answers, strict=True):
            caching = self._caching(weights, kv_budget, adapter, partition, salt, steer)
            if len(tokens) > 1:
                jobs.append(scores.job(tokens, caching, answer))
            else:
                answer.set([])
        description = ["score", number, prompts, kv_budget, adapter, partition, salt, top]
        return Call(number, answers, jobs, lambda: [*description, as_json(steer)], weights)

    def likelihoods(
        self,
        pairs: Sequence[Pair],
        kv_budget: int | None = None,
        adapter: str | None = None,
        weights: WeightsVersion | None = None,
        steer: Sequence[Steer] = (),
    ) -> Call[Answer[Likelihood]]:
        """A call with a result for each pair of a context and a continuation."""
        version, number = weights or self.weights, next(self._numbers)
        answers: list[Answer[Likelihood]] = [Answer() for _ in pairs]
        jobs = likelihood_jobs(pairs, answers, lambda: self._caching(version, kv_budget, adapter, steer=steer))
        description = ["loglikelihood", number, pairs, kv_budget, adapter]
        return Call(number, answers, jobs, lambda: [*description, as_json(steer)], version)

    def logits(self, tokens: list[int], sampling: Sampling) -> np.ndarray:
        """Waits for the logits that follow the tokens, under those of the settings that change the model's."""
        weights, answer = self.weights, Answer[np.ndarray]()
        job = Peek(tokens, self._caching(weights, sampling.kv_budget, sampling.adapter, steer=sampling.steer), answer)
        with self.running(Call(next(self._numbers), [answer], [job], lambda: ["logits", tokens], weights)):
            return answer.wait()

    def start(self, call: Call[Any]) -> None:
        weights, call.weights = call.weights, None
        assert weights is not None
        self.executor.add(call.jobs, weights, call.describe, continues=call.continues)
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

    @jax.core.eval_context()  # the caller may be inside a jit, whose tracers must not reach the engine's thread
    def change(self, changed: Callable[[WeightsVersion], WeightsVersion]) -> WeightsVersion:
        """Makes the version that later calls get. If this raises, nothing changes."""
        with self._changing:
            weights = changed(self.weights)
            self._weights = None if self._weights is None else weights
        return weights

    def close(self) -> None:
        self.executor.close()
        self._weights = None

    def cancel(self, call: Call[Any]) -> None:
        if call.watch:
            call.watch.cancel()
        self.executor.cancel(call.jobs, lambda: ["cancel", call.number])

    def follow(self) -> None:
        """Waits until the leader closes its engine."""
        if failure := self.executor.ended.wait():
            raise EngineError(failure)

    def _imitate(self, *command: Any) -> None:
        """Gives the executor exactly one command, for one of the leader's."""
        calls = self._imitated
        while calls and next(iter(calls.values())).ended:
            calls.popitem(last=False)
        match command:
            case "generate", number, described, partition, continues, _:
                requests = [self.inputs.described(*x) for x in described]
                self.start(
                    calls.setdefault(number, self.generation(requests, partition=partition, continues=continues))
                )
            case "score", number, prompts, kv_budget, adapter, partition, salt, top, steer:
                steer = check_steers(steer)
                call = self.scoring(prompts, kv_budget, adapter, partition=partition, salt=salt, top=top, steer=steer)
                self.start(calls.setdefault(number, call))
            case "cancel", number:
                self.cancel(calls.get(number) or self.generation([]))
            case ("warm_up",):
                self.executor.warm_up()
            case ("close",):
                self.executor.close()
            case _:
                raise EngineError(f"a process that follows another cannot carry out {command[0]}")

    def _jobs(
        self, weights: WeightsVersion, watch: Watch, partition: str, request: Request, outlet: Outlet
    ) -> Sequence[Job]:
        sampling = request.sampling
        caching = self._caching(
            weights, sampling.kv_budget, sampling.adapter, partition, sampling.cache_salt, sampling.steer
        )
        context = OutputContext(request, outlet, self.inputs.tokenizer, weights.origin_with(sampling.adapter))

        def stop(sample: int) -> None:
            """Cancels a sample. Several processes could not agree on when, so there it runs on unread."""
            if self._is_alone and not sampling.beams:  # a search has already ended
                self.executor.cancel([jobs[sample - sampling.first_sample]], lambda: ["stop"])

        if (guarded := context if sampling.guard is None else watch.admit(context, sampling.guard, stop)) is None:
            return []
        if sampling.beams:
            return Search(guarded, caching).beams
        jobs = [Generation(guarded, sampling.first_sample + i, caching) for i in range(sampling.n)]
        return jobs

    def _caching(
        self,
        weights: WeightsVersion,
        kv_budget: int | None,
        adapter: str | None,
        partition: str = "",
        salt: str | None = None,
        steer: Sequence[Steer] = (),
    ) -> Caching:
        """A request's `Caching`. Its salt says whose pages it may share: without the prefix cache, only its own."""
        fingerprint = weights.fingerprint_of(adapter)
        shared = hashlib.sha256(json.dumps([fingerprint, partition, salt, steering_name(steer)]).encode()).digest()
        own = shared if self.inputs.config.prefix_cache else secrets.token_bytes(32)
        return Caching(own, Budget.of(kv_budget) if kv_budget else None, fingerprint, steer)
