"""LoRA and QLoRA: trains an adapter over a frozen model."""

import contextlib
import dataclasses
import datetime
import functools
import json
import logging
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array
from tqdm import tqdm

from samesay import checks
from samesay.decode.keys import new_seed
from samesay.errors import EngineError, InputError
from samesay.kernels.tiling import UNTUNED
from samesay.lab import losses
from samesay.lab.datasets import Dataset
from samesay.lab.examples import Example, read_examples
from samesay.lab.packing import Shape, choose_shape, packed
from samesay.lab.runs import Run
from samesay.model import Adapter, CausalLM
from samesay.model.checkpoints import loading
from samesay.model.files.folder import Files
from samesay.model.lora.adapter import check_targets
from samesay.model.lora.experts import MOST_RANK
from samesay.model.parallel.sharding import EVERYWHERE
from samesay.serving.outputs.records import Origin

logger = logging.getLogger(__name__)
Path = str | os.PathLike[str]
_WARM_UP = 0.05  # of the steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """How to fine-tune. The optimiser is AdamW, with gradients clipped to a norm of 1.

    Attributes:
        rank: The adapter's rank.
        alpha: Its scale is this over the rank. By default twice the rank.
        targets: The projections to adapt, as in "q_proj" or "experts". By default, all those of attention and of plain
            MLPs.
        learning_rate: The peak rate. It rises over the first 5% of the steps, and falls to a tenth along a cosine.
        weight_decay: AdamW's weight decay.
        dropout: As for `samesay.model.score`.
        epochs: Passes over the data. By default 1, unless `steps` is set.
        steps: How many to take, instead.
        batch_size: Examples in a batch, over all replicas. Packed, they never take more memory than so many of the
            longest would.
        accumulation: How many batches make a step.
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
    mesh: Mesh | None = None,
    format: str | None = None,
    encoding: str | None = None,
) -> Trained:
    """Trains on `data`, and leaves an adapter in PEFT's format in `out`. Called again, it resumes.

    `out` is a folder or a gs:// URL. With `quant="nf4"` it is QLoRA: the model stays in NF4, with its scales quantised
    too. A `mesh` shards the model over its axis "model", and shares out each step's rows over its axis "data". `format`
    ("jsonl", "csv", "tsv", "parquet" or "text") and `encoding` are those of both `data` and `held_out`.
    """
    if not isinstance(training := training or Training(), Training):
        raise InputError(f"training must be a samesay.lab.Training, but is {training!r:.80}")
    dataset = Dataset(data, format, encoding)
    held = None if held_out is None else Dataset(held_out, format, encoding)
    checkpoint = loading.Source(Files(model, revision)).checkpoint
    mesh = losses.training_mesh(mesh, checkpoint.config)
    if (replicas := losses.replicas(mesh)) > (each := training.batch_size * training.accumulation):
        logger.warning("A step has %d examples, so some of the %d replicas are idle; raise batch_size", each, replicas)
    with contextlib.closing(Run(out, vars(Training()))) as run:
        kept = run.earlier.get("settings", {})
        seed: int = kept.get("seed", new_seed()) if training.seed is None else training.seed
        date = kept.get("date", str(datetime.date.today()))  # for a chat template that shows it
        # Only what is not at its default, so that a setting that is added later does not make this another run.
        given = {name: x for name, x in vars(training).items() if x != getattr(Training, name) and name != "save_every"}
        settings = given | {"seed": seed, "date": date}
        most, now = min(training.max_length, checkpoint.config.most_context), datetime.datetime.fromisoformat(date)
        examples = read_examples(dataset, checkpoint.tokenizer, most, now)
        others = [] if held is None else read_examples(held, checkpoint.tokenizer, most, now)
        sections = {
            "settings": settings,
            "data": {"examples": xxhash.xxh3_128_hexdigest(json.dumps(examples).encode())},
        }
        run.check(sections)
        if (largest := max(max(x.tokens) for x in (*examples, *others))) >= checkpoint.config.vocabulary:
            raise InputError(f"the data has token {largest}, which the tokenizer knows but the model does not")

        context = max(len(x.tokens) for x in (*examples, *others))
        pretrained = loading.open_model(
            model, revision=revision, dtype=dtype, quant=quant, mesh=mesh, max_context=context
        )
        run.recognise(origin := Origin.of(pretrained, None))
        sections["model"] = dict(origin.model)
        is_imported = pretrained.recipe is not None and pretrained.recipe["method"] == "imported"
        frozen = pretrained.model if is_imported and quant is None else losses.frozen(pretrained.model)
        del pretrained
        trainer = _Trainer(frozen, training, seed, examples)
        adapter = trainer.train(run, sections)
        adapter.save(run.folder, base_model=checkpoint.files.name)
    before, after = (trainer.loss(x, others) if others else None for x in (trainer.start, adapter))
    return Trained(adapter=adapter, steps=trainer.steps, seed=seed, loss_before=before, loss_after=after)


class _Trainer:
    """The training loop. A step depends only on its number and the state before it, so resuming changes no bit.

    The settings alone say which examples a step has. Packing and the mesh change only the order of its sums.
    """

    def __init__(self, model: CausalLM, training: Training, seed: int, examples: list[Example]) -> None:
        import optax  # only training needs it

        self._model, self._training, self._examples = model, training, examples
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
        state, zeros = self._placed((state, (np.float32(0), jax.tree.map(np.zeros_like, self.start))))
        shape = self._shape(map(self._drawn, range(self.steps)), self._examples)
        update, dropout = jax.jit(self._update, compiler_options=UNTUNED), self._training.dropout or None
        with tqdm(
            range(done, self.steps), "Training", self.steps, initial=done, unit="step", mininterval=2
        ) as progress:
            for step in progress:
                examples, sums = self._drawn(step), zeros
                # One key for all rows, so that an example's masks do not depend on the row that it is packed into.
                key = self._placed(jax.random.fold_in(self._key, ~np.uint32(step))) if dropout else None
                for rows in packed(examples, shape):
                    sums = losses.add_gradient(sums, self._model, state[0], rows, key, dropout)
                state, loss = update(state, sums, np.float32(_counted(examples)))
                if not math.isfinite(loss := float(loss)):
                    cure = "start again with a lower learning_rate, or in float32"
                    raise EngineError(f"the loss or its gradient is not finite at step {step + 1}; {cure}")
                progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                if (step + 1) % self._training.save_every == 0 or step + 1 == self.steps:
                    run.save(step + 1, state)
        return jax.tree.map(jnp.asarray, jax.device_get(state[0]))  # off the mesh, so that it fits any model

    def loss(self, adapter: Adapter, examples: list[Example]) -> float:
        """The mean loss on some examples. The sum is exact, so it does not depend on how they are packed."""
        adapter, passes = self._placed(adapter), packed(examples, self._shape([examples], examples))
        each = (np.asarray(losses.token_losses(self._model, adapter, rows)).ravel().tolist() for rows in passes)
        return math.fsum(loss for values in each for loss in values) / _counted(examples)

    def _drawn(self, step: int) -> list[Example]:
        count, epochs = len(self._examples), self._training.epochs or (0 if self._training.steps else 1)
        places = range(step * self._each, min((step + 1) * self._each, epochs * count or 2**63))
        return [self._examples[_order(*self._words, place // count, count)[place % count]] for place in places]

    def _shape(self, steps: Iterable[list[Example]], examples: list[Example]) -> Shape:
        lengths = ([len(example.tokens) for example in step] for step in steps)
        longest, model = max(len(example.tokens) for example in examples), self._model
        return choose_shape(
            lengths, longest, self._training.batch_size, losses.replicas(model.mesh), model.config.context
        )

    def _placed(self, tree: Any) -> Any:
        """Arrays on every device of the model's, where a step leaves its results, so that nothing compiles twice."""
        mesh = self._model.mesh
        return jax.device_put(tree, None if mesh is None else NamedSharding(mesh, EVERYWHERE))

    def _update(self, state: Any, sums: tuple[Array, Adapter], count: Array) -> tuple[Any, Array]:
        (adapter, moments), (loss, gradient) = state, jax.tree.map(lambda x: x / count, sums)
        finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(gradient)]).all()
        with jax.numpy_dtype_promotion("standard"):  # which optax needs
            updates, moments = self._optimiser.update(gradient, moments, adapter)
        return (self._apply(adapter, updates), moments), jnp.where(finite, loss, jnp.nan)


@functools.lru_cache(2)
def _order(high: int, low: int, epoch: int, count: int) -> np.ndarray:
    return np.random.RandomState([high, low, epoch]).permutation(count)  # this generator's stream is frozen


def _counted(examples: Sequence[Example]) -> int:
    return sum(sum(example.counted) for example in examples)
