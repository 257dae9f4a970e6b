"""What a GGUF file says of its model's sizes, windows and RoPE, in the words of a config.json."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from samesay.errors import CheckpointError
from samesay.model.checkpoints.gguf.header import Stored, shortest
from samesay.model.checkpoints.gguf.metadata import Metadata
from samesay.model.config import MOST_HEAD_DIM, MOST_LAYERS

Json = dict[str, Any]
_ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_STOPPED = 1e30
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"}


class Description:
    """What a file says of its model, and the parts of a config that several architectures share."""

    def __init__(self, keys: Metadata, tensors: Mapping[str, Stored], read: Callable[[Stored], np.ndarray]) -> None:
        self.keys, self.tensors, self._read = keys, tensors, read
        self.layers, self.context = keys.count("block_count", most=MOST_LAYERS), keys.count("context_length")
        self.hidden, self.heads = keys.count("embedding_length"), self.size("attention.head_count")
        self.head_dim = keys.count("attention.key_length", self.hidden // self.heads, MOST_HEAD_DIM)
        self.used: set[str] = set()  # the tensors that went into the config
        self.spare = 0  # further layers, which are not run

    def without_spare_layers(self) -> None:
        """Takes off the last layers, if they only predict further tokens."""
        self.spare = self.keys.natural("nextn_predict_layers", 0)
        if self.spare >= self.layers:
            raise CheckpointError(f"{self.keys.source}: nextn_predict_layers must be less than block_count")
        self.layers -= self.spare

    def require_heads(self, width: int, turned: int, suffix: str = "") -> None:
        """Refuses heads of other sizes. The layers with a window have keys of their own, which end in "_swa"."""
        for name in ("attention.key_length", "attention.value_length"):
            self.keys.require(name + suffix, width)
        self.keys.require(f"rope.dimension_count{suffix}", turned)

    def size(self, name: str, default: int | None = None, layers: Sequence[int] = ()) -> int:
        """A size that the file may give for each layer, if all have the same, or all of these `layers`."""
        if not isinstance(sizes := self.keys.get(name), list):
            return self.keys.count(name, default)
        if layers:
            listed = self.keys.items(name, (int,), self.layers)
            sizes = [listed[layer] for layer in layers]
        if len(set(sizes)) != 1:
            raise CheckpointError(f"{self.keys.source}: {name} differs between layers, which is not supported")
        return self.keys.replaced(**{name: sizes[0]}).count(name)

    def sizes(self, model_type: str, class_name: str, width: int | None = None) -> Json:
        """The fields that most configs have. `width` is the MLPs', for a model whose file need not have just one."""
        return {
            "model_type": model_type,
            "architectures": [f"{class_name}ForCausalLM"],
            "hidden_size": self.hidden,
            "intermediate_size": width or self.size("feed_forward_length"),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.context,
        }

    def like_llama(
        self, model_type: str, class_name: str, *, turned: int | None = None, width: int | None = None
    ) -> Json:
        for suffix in ("", "_swa"):
            self.require_heads(self.head_dim, turned or self.head_dim, suffix)
        return (self.sizes(model_type, class_name, width) | self.rope(turned or self.head_dim)) | {
            "num_key_value_heads": self.size("attention.head_count_kv", self.heads),
            "head_dim": self.head_dim,
            "rms_norm_eps": self.keys.number("attention.layer_norm_rms_epsilon"),
        }

    def rope(self, turned: int) -> Json:
        scaling = self._scaling(theta := self.keys.number("rope.freq_base", 10_000), turned)
        return {"rope_theta": theta, **({"rope_scaling": scaling} if scaling else {})}

    def biases(self, *places: str) -> Json:
        first = {"attention": "attn_output", "mlp": "ffn_down"}
        return {f"{place}_bias": f"blk.0.{first[place]}.bias" in self.tensors for place in places}

    def window(self, default: int = 0) -> int | None:
        return self.keys.natural("attention.sliding_window", default) or None

    def windows(self, every: int, default: int = 0) -> Json:
        """The windows of a model in which, unless the file says, one layer in `every` sees the whole sequence."""
        name, window = "attention.sliding_window_pattern", self.window(default)
        if isinstance(self.keys.get(name), list):
            slides = self.keys.items(name, (bool, int), self.layers)
        else:
            every = self.keys.natural(name, every)
            slides = [not every or (layer + 1) % every for layer in range(self.layers)]
        kinds = ["sliding_attention" if window and x else "full_attention" for x in slides]
        return {"sliding_window": window or self.context, "layer_types": kinds}

    def experts(self) -> Json:
        return {
            "num_local_experts": self.keys.count("expert_count"),
            "num_experts_per_tok": self.size("expert_used_count"),
        }

    def rotary_share(self) -> tuple[int, float]:
        """How many of a head's features turn, and the share from which a config's reader gets that count back."""
        turned = self.keys.count("rope.dimension_count", self.head_dim, self.head_dim)
        return turned, self._share(turned)

    def proportional_share(self) -> float:
        """The share of a head that turns, if a tensor stops the rest by dividing its frequencies by a huge number."""
        factors = self._factors(name := _ROPE_TENSORS[0], self.head_dim // 2) or []
        if not (pairs := factors.count(1)) or min(factors[pairs:], default=_STOPPED) < _STOPPED:
            raise CheckpointError(f"{self.keys.source}: the tensor {name} must hold ones, and then only {_STOPPED}")
        return self._share(2 * pairs)

    def _share(self, turned: int) -> float:
        share = turned / self.head_dim
        return share if int(self.head_dim * share) == turned else math.nextafter(share, 1)

    def _scaling(self, theta: float, turned: int) -> Json:
        keys = self.keys
        keys.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
        kind, trained = keys.text("rope.scaling.type", "linear"), keys.get("rope.scaling.original_context_length")
        original = {"original_max_position_embeddings": trained or self.context}
        fixed, short, long = (self._factors(name, turned // 2) for name in _ROPE_TENSORS)
        if ((short or long or fixed) and kind == "yarn") or (fixed and (short or long)):
            raise CheckpointError(f"{keys.source}: RoPE is scaled in two ways at once, which is not supported")
        if short or long or kind == "longrope":
            if not (short and long):
                raise CheckpointError(f"{keys.source}: longrope needs the tensors {' and '.join(_ROPE_TENSORS[1:])}")
            factors = {"short_factor": short, "long_factor": long}
            magnitude = keys.number("rope.scaling.attn_factor", 1)
            return {"rope_type": "longrope", **factors, **original, "attention_factor": magnitude}
        if fixed:
            return _from_factors(fixed, theta, self.context)
        given = [keys.number(name) for name in ("rope.scaling.factor", "rope.scale_linear") if keys.has(name)]
        if kind == "none" or not given or (kind, given[0]) == ("linear", 1):
            return {}
        scaling: Json = {"rope_type": kind, "factor": given[0]}
        if kind == "yarn":
            scaling |= original
            scaling |= {x: keys.number(key) for name, x in _YARN.items() if keys.has(key := f"rope.scaling.{name}")}
            if keys.has(key := "rope.scaling.yarn_log_multiplier"):
                scaling |= {"mscale": 1.0, "mscale_all_dim": keys.number(key)}
            if not keys.flag("rope.scaling.yarn_truncate", True):
                scaling["truncate"] = False
        return scaling

    def _factors(self, name: str, count: int) -> list[float] | None:
        """What a tensor divides each of RoPE's frequencies by."""
        if (tensor := self.tensors.get(name)) is None:
            return None
        self.used.add(name)
        if tensor.shape != (count,) or not np.all(np.isfinite(values := self._read(tensor)) & (values > 0)):
            raise CheckpointError(f"{tensor.file}: tensor {name} must hold {count} positive numbers")
        return list(map(shortest, values.astype(np.float32)))


def _from_factors(factors: list[float], theta: float, context: int) -> Json:
    """Llama 3's scaling, of which a file keeps only the result. Any other factors are a longrope with no choice."""
    turns = 8192 * theta ** -(np.arange(len(factors)) / len(factors)) / (2 * math.pi)
    slowed = np.clip((4 - turns) / 3, 0, 1)
    if np.allclose(1 / (slowed / max(factors) + 1 - slowed), factors, rtol=1e-5, atol=0):
        return {"rope_type": "llama3", "factor": max(factors), **_LLAMA3}
    fixed = {"short_factor": factors, "long_factor": factors, "factor": 1.0, "attention_factor": 1.0}
    return {"rope_type": "longrope", "original_max_position_embeddings": context, **fixed}
