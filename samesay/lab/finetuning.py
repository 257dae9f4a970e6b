"""LoRA and QLoRA: trains an adapter over a frozen model."""

import contextlib
import dataclasses
import datetime
import functools
import json
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int
from tqdm import tqdm

from samesay import checks, storage
from samesay.decode.keys import new_seed
from samesay.errors import EngineError, InputError
from samesay.kernels.tiling import UNTUNED
from samesay.lab.examples import Example, read_examples
from samesay.lab.runs import Run
from samesay.model import Adapter, CausalLM, adapt, score
from samesay.model.checkpoints import loading
from samesay.model.files.folder import Files
from samesay.model.lora.adapter import MOST_RANK, check_targets
from samesay.model.parameters import is_matrix
from samesay.quant.double import DoubleQuantised
from samesay.serving.outputs.records import Origin

Path = str | os.PathLike[str]
_WARM_UP = 0.05  # of the steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """How to fine-tune. The optimiser is AdamW, with gradients clipped to a norm of 1.

    Attributes:
        rank: The adapter's rank.
        alpha: Its scale is this over the rank. By default twice the rank.
        targets: The projections to adapt, as in "q_proj". By default, all in the blocks but experts.
        learning_rate: The peak rate. It rises over the first 5% of the steps, and falls to a tenth along a cosine.
        weight_decay: AdamW's weight decay.
        dropout: As for `samesay.model.score`.
        epochs: Passes over the data. By default 1, unless `steps` is set.
        steps: How many to take, instead.
        batch_size: Examples that go through the model at once.
        accumulation: How many such batches make a step.
        max_length: The most tokens in an example. A text is cut into several, and a chat loses its end.
        seed: Decides the adapter's start, the order of the data and dropout. If unset, one is drawn and kept.
        save_every: Steps between checkpoints.
    """

    rank: int = 16
    alpha: float | None = None
    targets: Sequence[str] | None = None
    learning_rate: float = 2e-4
    weight_decay: float = 0.0
    dropout: float = 0.0
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 4
    accumulation: int = 1
    max_length: int = 512
    seed: int | None = None
    save_every: int = 50

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise InputError("give epochs or steps, not both")
        checked: dict[str, Any] = {
            "rank": checks.integer("rank", self.rank, 1, MOST_RANK),
            "alpha": None if self.alpha is None else checks.real("alpha", self.alpha, "above 0", lambda x: x > 0),
            "targets": None if self.targets is None else check_targets(self.targets),
            "learning_rate": checks.real("learning_rate", self.learning_rate, "above 0", lambda x: x > 0),
            "weight_decay": checks.real("weight_decay", self.weight_decay, "of at least 0", lambda x: x >= 0),
            "dropout": checks.real("dropout", self.dropout, "from 0 to below 1", lambda x: 0 <= x < 1),
            "max_length": checks.integer("max_length", self.max_length, 2),
            "seed": None if self.seed is None else checks.integer("seed", self.seed, 0, 2**64 - 1),
        }
        optional = [name for name in ("epochs", "steps") if getattr(self, name) is not None]
        for name in ("batch_size", "accumulation", "save_every", *optional):
            checked[name] = checks.integer(name, getattr(self, name), 1, 2**31 - 1)
        for name, value in checked.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained:
    """What `finetune` made. The losses are means over the held-out tokens that count, in nats; None without any."""

    adapter: Adapter
    steps: int
    seed: int
    loss_before: float | None
    loss_after: float | None


class _Rows(NamedTuple):
    tokens: Int[Array, "*rows width"]
    counted: Bool[Array, "*rows width"]


def finetune(
    model: Path,
    data: Path,
    out: Path,
    training: Training | None = None,
    *,
    held_out: Path | None = None,
    quant: str | None = None,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
) -> Trained:
    """Trains on `data`, and leaves an adapter in PEFT's format in `out`. Called again, it resumes.

    `out` is a folder or a gs:// URL. With `quant="nf4"` it is QLoRA: the model stays in NF4, with its
    scales quantised too.
    """
    if not isinstance(training := training or Training(), Training):
        raise InputError(f"training must be a samesay.lab.Training, but is {training!r:.80}")
    storage.local_path(data, "the data")
    storage.local_path(held_out or "", "the held-out data")
    checkpoint = loading.Source(Files(model, revision)).checkpoint
    with contextlib.closing(Run(out, vars(Training()))) as run:
        kept = run.earlier.get("settings", {})
        seed: int = kept.get("seed", new_seed()) if training.seed is None else training.seed
        date = kept.get("date", str(datetime.date.today()))  # for a chat template that shows it
        # Only what is not at its default, so that a setting that is added later does not make this another run.
        given = {name: x for name, x in vars(training).items() if x != getattr(Training, name) and name != "save_every"}
        settings = given | {"seed": seed, "date": date}
        most, now = min(training.max_length, checkpoint.config.context), datetime.datetime.fromisoformat(date)
        examples = read_examples(data, checkpoint.tokenizer, most, now)
        others = [] if held_out is None else read_examples(held_out, checkpoint.tokenizer, most, now)
        sections = {
            "settings": settings,
            "data": {"examples": xxhash.xxh3_128_hexdigest(json.dumps(examples).encode())},
        }
        run.check(sections)
        if (largest := max(max(x.tokens) for x in (*examples, *others))) >= checkpoint.config.vocabulary:
            raise InputError(f"the data has token {largest}, which the tokenizer knows but the model does not")

        pretrained = loading.open_model(model, revision=revision, dtype=dtype, quant=quant)
        run.recognise(origin := Origin.of(pretrained, None))
        sections["model"] = dict(origin.model)
        frozen = jax.tree.map(_compacted, pretrained.model, is_leaf=is_matrix)
        del pretrained
        trainer = _Trainer(frozen, training, seed, examples)
        adapter = trainer.train(run, sections)
        adapter.save(run.folder, base_model=os.fspath(model))
    before, after = (trainer.loss(x, others) if others else None for x in (trainer.start, adapter))
    return Trained(adapter=adapter, steps=trainer.steps, seed=seed, loss_before=before, loss_after=after)


def _compacted(node: Any) -> Any:
    return _double(node) if is_matrix(node) and node.form == "nf4" else node


_double = jax.jit(DoubleQuantised.of)


class _Trainer:
    """The training loop. A step depends only on its number and the state before it, so resuming changes no bit."""

    def __init__(self, model: CausalLM, training: Training, seed: int, examples: list[Example]) -> None:
        import optax  # only training needs it

        self._model, self._training, self._examples, self._width = model, training, examples, _widest(examples)
        self._words, self._each = list(divmod(seed, 2**32)), training.batch_size * training.accumulation
        self.steps = training.steps or -(-(training.epochs or 1) * len(examples) // self._each)
        self._key = jax.random.wrap_key_data(jnp.array(self._words, np.uint32), impl="threefry2x32")
        self.start = Adapter.new(model, self._key, rank=training.rank, alpha=training.alpha, targets=training.targets)
        peak, rise = training.learning_rate, int(_WARM_UP * self.steps)
        rate = optax.warmup_cosine_decay_schedule(peak / (rise + 1), peak, rise, self.steps, peak / 10)
        adamw = optax.adamw(rate, weight_decay=training.weight_decay)
        self._optimiser, self._apply = optax.chain(optax.clip_by_global_norm(1), adamw), optax.apply_updates

    def train(self, run: Run, sections: dict[str, Any]) -> Adapter:
        done, state = run.begin(sections, (self.start, self._optimiser.init(self.start)))
        advance = jax.jit(self._advance, compiler_options=UNTUNED)
        with tqdm(
            range(done, self.steps), "Training", self.steps, initial=done, unit="step", mininterval=2
        ) as progress:
            for step in progress:
                rows = _padded(self._drawn(step), self._each, self._width)
                state, loss = advance(self._model, state, rows, np.uint32(step))
                if not math.isfinite(loss := float(loss)):
                    cure = "start again with a lower learning_rate, or in float32"
                    raise EngineError(f"the loss or its gradient is not finite at step {step + 1}; {cure}")
                progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                if (step + 1) % self._training.save_every == 0 or step + 1 == self.steps:
                    run.save(step + 1, state)
        return state[0]

    def loss(self, adapter: Adapter, examples: list[Example]) -> float:
        size, width = self._training.batch_size, _widest(examples)
        batches = [_padded(examples[start : start + size], size, width) for start in range(0, len(examples), size)]
        total = sum(float(_evaluate(adapter, self._model, rows, None, None)) for rows in batches)
        return total / sum(sum(example.counted) for example in examples)

    def _drawn(self, step: int) -> list[Example]:
        count, epochs = len(self._examples), self._training.epochs or (0 if self._training.steps else 1)
        places = range(step * self._each, min((step + 1) * self._each, epochs * count or 2**63))
        return [self._examples[_order(*self._words, place // count, count)[place % count]] for place in places]

    def _advance(self, model: CausalLM, state: Any, rows: _Rows, step: Array) -> tuple[Any, Array]:
        (adapter, moments), training = state, self._training
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            jax.random.fold_in(self._key, ~step), jnp.arange(self._each, dtype=jnp.uint32)
        )

        def add(sums: Any, part: tuple[_Rows, Array]) -> tuple[Any, None]:
            dropping = (part[1], training.dropout) if training.dropout else (None, None)
            return jax.tree.map(jnp.add, sums, jax.value_and_grad(_loss)(adapter, model, part[0], *dropping)), None

        parts = jax.tree.map(lambda x: x.reshape(training.accumulation, -1, *x.shape[1:]), (rows, keys))
        sums, _ = lax.scan(add, (jnp.float32(0), jax.tree.map(jnp.zeros_like, adapter)), parts)
        loss, gradient = jax.tree.map(lambda x: x / rows.counted.sum(dtype=jnp.float32), sums)
        finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(gradient)]).all()
        with jax.numpy_dtype_promotion("standard"):  # which optax needs
            updates, moments = self._optimiser.update(gradient, moments, adapter)
        return (self._apply(adapter, updates), moments), jnp.where(finite, loss, jnp.nan)


def _loss(adapter: Adapter, model: CausalLM, rows: _Rows, key: Array | None, dropout: float | None) -> Array:
    logprobs = score(adapt(model, adapter), rows.tokens, key=key, dropout=dropout)
    return -jnp.where(rows.counted[:, 1:], logprobs, 0).sum()


_evaluate = jax.jit(_loss, compiler_options=UNTUNED)


@functools.lru_cache(2)
def _order(high: int, low: int, epoch: int, count: int) -> np.ndarray:
    return np.random.RandomState([high, low, epoch]).permutation(count)  # this generator's stream is frozen


def _widest(examples: Sequence[Example]) -> int:
    return max(len(example.tokens) for example in examples)


def _padded(examples: Sequence[Example], count: int, width: int) -> _Rows:
    rows: Any = _Rows(np.zeros((count, width), np.int32), np.zeros((count, width), bool))  # type: ignore[arg-type]
    for row, (tokens, counted) in enumerate(examples):
        rows.tokens[row, : len(tokens)], rows.counted[row, : len(tokens)] = tokens, counted
    return rows
