"""The sizes and constants of a decoder-only transformer."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

from samesay.errors import CheckpointError
from samesay.model.files.fields import Fields
from samesay.model.rope import Rope

_LAYER_TYPES = "full_attention", "sliding_attention"
# Far above any real model's. A model is laid out in full before its tensors are looked for.
MOST_LAYERS, MOST_HEAD_DIM, _MOST_EXPERTS, _MOST_USED = 1024, 4096, 1024, 64


class HeadSizes(NamedTuple):
    """The heads of an attention layer, and each device's share of them."""

    queries: int
    keys: int
    width: int

    def copies(self, devices: int) -> int:
        """How many devices hold each key head, and share out its queries. It is 1 unless devices outnumber heads."""
        group, most = self.queries // self.keys, max(1, devices // self.keys)
        return max(count for count in range(1, most + 1) if group % count == 0)

    def own(self, devices: int) -> "HeadSizes":
        """The heads on each device."""
        keys = -(-self.keys * (copies := self.copies(devices)) // devices)
        return HeadSizes(keys * self.queries // self.keys // copies, keys, self.width)


@dataclasses.dataclass(frozen=True)
class Config:
    """A model's sizes and constants, from its config.json. A family that has more adds them in a subclass."""

    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_epsilon: float
    rope: Rope | None
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    family: str = "llama"  # the checkpoint's model_type
    windows: tuple[int | None, ...] = ()  # how far back each layer sees, if any is limited
    local_rope: Rope | None = None  # for the layers with a window, if it differs
    query_scale: float | None = None  # if not one over the root of head_dim
    attention_cap: float | None = None
    logit_cap: float | None = None
    experts: int = 0
    experts_used: int = 0  # by each token
    expert_width: int = 0
    normalised_routing: bool = False  # the shares of a token's experts add up to 1
    dense_layers: tuple[int, ...] = ()  # that have no experts, in a model that has them
    unrotated_layers: tuple[int, ...] = ()  # that have no rotary embeddings, in a model that has them
    stated_context: int | None = None  # max_position_embeddings, if the scaling of RoPE makes the context another
    longrope: bool = False  # its angles were chosen for this context

    @classmethod
    def read(cls, fields: Fields, *, partial_rope: bool = False) -> Self:
        """Reads the names in a Hugging Face config.json, with Llama's defaults."""
        hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
        kv_heads = fields.count("num_key_value_heads", heads)
        head_dim = fields.count("head_dim", hidden // heads, MOST_HEAD_DIM)
        if heads % kv_heads:
            raise CheckpointError(f"{fields.source}: {heads} attention heads cannot share {kv_heads} key-value heads")
        if head_dim % 2 or not head_dim:
            raise CheckpointError(f"{fields.source}: rotary embeddings need an even head_dim, but it is {head_dim}")
        context = fields.count("max_position_embeddings", 2048)
        rope = Rope.read(fields, head_dim, context, partial=partial_rope)
        return cls(
            vocabulary=fields.count("vocab_size"),
            hidden=hidden,
            intermediate=fields.count("intermediate_size"),
            layers=fields.count("num_hidden_layers", most=MOST_LAYERS),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            context=rope.context,
            norm_epsilon=fields.number("rms_norm_eps", 1e-6),
            rope=rope,
            tied=fields.flag("tie_word_embeddings", False),
            attention_bias=fields.flag("attention_bias", False),
            mlp_bias=fields.flag("mlp_bias", False),
            stated_context=None if rope.context == context else context,
            longrope=rope.longer is not None,
        )

    def reaching(self, context: int | None) -> Self:
        """The config for sequences of up to this length. Only longrope has a choice, and without a length is short."""
        if self.rope is None or (longer := self.rope.longer) is None or (context or 0) <= self.context:
            return self
        return dataclasses.replace(self, rope=longer, context=longer.context, stated_context=None)

    @property
    def most_context(self) -> int:
        """The longest context with which the checkpoint can be loaded."""
        return self.reaching(self.context + 1).context

    def with_windows(self, fields: Fields, slides: Callable[[int], bool]) -> Self:
        """A copy with sliding windows. `slides` says which layers have one, if the file lists no layer_types."""
        kinds = fields.get("layer_types") or [_LAYER_TYPES[slides(layer)] for layer in range(self.layers)]
        if not isinstance(kinds, list) or len(kinds) != self.layers or any(x not in _LAYER_TYPES for x in kinds):
            raise CheckpointError(f"{fields.source}: layer_types must be {self.layers} of {' or '.join(_LAYER_TYPES)}")
        window = None if fields.get("sliding_window") is None else fields.count("sliding_window")
        windows = tuple(window if kind == _LAYER_TYPES[True] else None for kind in kinds)
        return dataclasses.replace(self, windows=windows if any(windows) else ())

    def with_experts(self, fields: Fields, width: int) -> Self:
        count = fields.count("num_local_experts", fields.count("num_experts", most=_MOST_EXPERTS), _MOST_EXPERTS)
        used = fields.count("num_experts_per_tok", most=min(count, _MOST_USED))
        return dataclasses.replace(self, experts=count, experts_used=used, expert_width=width)

    @property
    def head_sizes(self) -> tuple[HeadSizes, ...]:
        """The config's own heads. A subclass adds those of any layers that have others."""
        return (HeadSizes(self.heads, self.kv_heads, self.head_dim),)

    @property
    def ropes(self) -> list[Rope]:
        return [rope for rope in (self.rope, self.local_rope) if rope is not None]

    def identity(self) -> dict[str, object]:
        """The fields for the weights' fingerprint. A new field needs a default, so that older records still match."""
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        named = {field.name: value for field, value in values.items() if value != field.default}
        named["context"], _ = named.pop("stated_context", self.context), named.pop("longrope", None)
        return {name: value.settings if isinstance(value, Rope) else value for name, value in named.items()}
