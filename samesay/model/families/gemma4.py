"""Gemma 4's text model: wider heads in the full layers, shared keys, per-layer inputs, and experts beside the MLP."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from samesay import decimals
from samesay.errors import CheckpointError
from samesay.kernels.interface import Pages, Routes, Scores
from samesay.model import layers
from samesay.model.causal import CausalLM
from samesay.model.config import MOST_HEAD_DIM, MOST_LAYERS, Config, HeadSizes
from samesay.model.families import images
from samesay.model.families.gemma import rounded_root
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Experts, Fused, Lent, Linear, Norm, Slot, Spec, Split, Step, Units
from samesay.model.layers.pages import KeysAndValues
from samesay.model.layers.slots import LOOKED_UP
from samesay.model.parallel.division import OfHeads, Width
from samesay.model.rope import by_layer_type

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ROPES = {
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}
_DEFAULTS = {"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30}
_DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
_OF_KEYS = re.compile(r"model\.layers\.([0-9]{1,9})\.self_attn\.[kv]_(proj|norm)\.")


@dataclasses.dataclass(frozen=True)
class Gemma4Config(Config):
    """Gemma 4's config. `kv_heads` and `head_dim` are the windowed layers', and `intermediate` the widest MLP's."""

    full_heads: HeadSizes | None = None  # of the layers with no window, if theirs differ
    keys_are_values: bool = False  # in those layers, one projection gives both
    sharing_layers: int = 0  # the last so many have no keys and values of their own
    narrow: int = 0  # the width of the other layers' MLPs, if it is less
    input_width: int = 0  # of a layer's own input

    @property
    def head_sizes(self) -> tuple[HeadSizes, ...]:
        return *super().head_sizes, *filter(None, [self.full_heads])

    def window_of(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def owner_of(self, layer: int) -> int:
        """The layer whose keys this one uses: its own, or those of the last of its type that has any."""
        own = range(min(layer + 1, self.layers - self.sharing_layers))
        return max(x for x in own if self.window_of(x) == self.window_of(layer))


class Attention(nnx.Module):
    """Attention with a norm on its values too, whose keys and values may be an earlier layer's."""

    def __init__(self, config: Gemma4Config, layer: int, name: str) -> None:
        window, is_owner = config.window_of(layer), config.owner_of(layer) == layer
        self.sizes = sizes = config.head_sizes[0 if window else -1]
        self.spec = Spec(window, None if sizes == config.head_sizes[0] else KeysAndValues(sizes))
        self.scores, self.rope, self.lends = Scores(1.0, window), int(bool(window)), bool(config.sharing_layers)
        parts = "q" if not is_owner else "qk" if config.keys_are_values and not window else "qkv"
        axes = [OfHeads(sizes, "queries" if part == "q" else "keys") for part in parts]
        widths = {f"{name}.{part}_proj": axis.size for part, axis in zip(parts, axes, strict=True)}
        linear = functools.partial(Linear, bias=config.attention_bias)
        self.qkv = linear(config.hidden, widths, Split("outputs", tuple(axes)))
        self.out = linear(axes[0].size, {f"{name}.o_proj": config.hidden}, Split("inputs", (axes[0],)))
        self.query_norm = Norm(f"{name}.q_norm", sizes.width, config.norm_epsilon)
        self.key_norm = Norm(f"{name}.k_norm", sizes.width, config.norm_epsilon) if is_owner else None

    def __call__(self, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        step, own = step.with_heads(self.sizes), self.sizes.own(step.devices)
        heads = self.qkv(x, step).reshape(len(x), -1, own.width)
        parts, turned = [self.query_norm(heads[:, : own.queries], step)], own.queries
        if self.key_norm is None:
            parts.append(step.borrowed)
        else:
            keys, values = heads[:, turned : turned + own.keys], heads[:, -own.keys :]
            rows, ones = values.reshape(-1, own.width), jnp.ones(own.width, jnp.float32)
            normed = step.kernels.rms_norm(rows, ones, self.key_norm.epsilon, step.live * own.keys)
            parts, turned = [*parts, self.key_norm(keys, step), normed.reshape(values.shape)], turned + own.keys
        qkv = jnp.concatenate([part.astype(jnp.float32) for part in parts], axis=1)
        qkv = step.kernels.rotate(qkv, *step.angles[self.rope], turned, step.live)
        attended, pages = step.attend(qkv, pages, self.scores)
        lends = self.lends and self.key_norm is not None
        return self.out(attended.reshape(len(x), -1), step), Lent(pages, qkv[:, own.queries :]) if lends else pages


class Router(layers.Router):
    """A router with a norm before it, and a factor for each expert's share."""

    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config, f"{name}.proj")
        self.epsilon, self.inverse_root = config.norm_epsilon, decimals.power(config.hidden, -0.5)
        self.input_scale = nnx.Param(Slot({f"{name}.scale": (config.hidden,)}))
        self.expert_scale = nnx.Param(Slot({f"{name}.per_expert_scale": (config.experts,)}))

    def routes(self, x: Array, step: Step) -> Routes:
        logits = self(step.kernels.rms_norm(x, self.input_scale[...], self.epsilon, step.live), step)
        chosen, shares = step.kernels.route(step.scale(logits, self.inverse_root), None, self.routing, step.live)
        return Routes(chosen, shares * self.expert_scale[...].at[chosen].get(mode="clip"))


class Mixture(nnx.Module):
    """The experts of a block. It adds their output to that of the block's MLP."""

    def __init__(self, config: Config, block: str) -> None:
        self.experts = Experts(
            config, block, router=Router(config, f"{block}.router"), activation="geglu", fused=Fused()
        )
        self.after_mlp, self.norm, self.after = (
            Norm(f"{block}.{name}_feedforward_layernorm_{number}", config.hidden, config.norm_epsilon)
            for name, number in (("post", 1), ("pre", 2), ("post", 2))
        )

    def __call__(self, x: Array, dense: Array, step: Step) -> Array:
        mixed = self.after(self.experts(self.norm(x, step), step, routed_by=x), step)
        return self.after_mlp(dense, step).astype(jnp.float32) + mixed.astype(jnp.float32)


class InputBranch(nnx.Module):
    """A block's third branch: its per-layer input, gated by the stream."""

    def __init__(self, config: Gemma4Config, block: str) -> None:
        hidden, width = config.hidden, config.input_width
        self.axis = axis = Units(width)
        self.gate = Linear(hidden, {f"{block}.per_layer_input_gate": width}, Split("outputs", (axis,)))
        self.out = Linear(width, {f"{block}.per_layer_projection": hidden}, Split("inputs", (axis,)))
        self.after = Norm(f"{block}.post_per_layer_input_norm", hidden, config.norm_epsilon)

    def __call__(self, x: Array, step: Step) -> Array:
        both = jnp.concatenate([self.gate(x, step), step.own(step.layer_input, self.axis)], axis=1)
        return self.after(self.out(step.kernels.activate(both, "geglu", step.live), step), step).astype(jnp.float32)


class Block(nnx.Module):
    def __init__(self, config: Gemma4Config, layer: int) -> None:
        name, is_owner = f"model.layers.{layer}", config.owner_of(layer) == layer
        self.attention = Attention(config, layer, f"{name}.self_attn")
        self.mlp = MLP.named(config, f"{name}.mlp", "geglu", width=config.narrow if is_owner else None)
        self.attention_norm, self.after_attention, self.mlp_norm, self.after_mlp = (
            Norm(f"{name}.{place}_layernorm", config.hidden, config.norm_epsilon)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.mixture = Mixture(config, name) if config.experts else None
        self.input_branch = InputBranch(config, name) if config.input_width else None
        self.scalar = nnx.Param(Slot({f"{name}.layer_scalar": (1,)}))

    def __call__(self, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        attended, pages = self.attention(self.attention_norm(x, step), pages, step)
        x = step.add(x, self.after_attention(attended, step), "attention")
        y = self.mlp(self.mlp_norm(x, step), step)
        x = step.add(x, self.after_mlp(y if self.mixture is None else self.mixture(x, y, step), step), "mlp")
        if self.input_branch is not None:  # not by `step.add`, which would make it a place to read and patch
            x += step.dropped(self.input_branch(x, step), "input")
        return step.scale(x, lax.stop_gradient(self.scalar[...][0])), pages  # transformers does not train it either


class LayerInputs(nnx.Module):
    """Every layer's own input: a second embedding of the token, and a projection of the first."""

    def __init__(self, config: Gemma4Config) -> None:
        width, wide = config.input_width, config.layers * config.input_width
        self.embedding = Linear(wide, {"model.embed_tokens_per_layer": config.vocabulary}, LOOKED_UP)
        self.projection = Linear(
            config.hidden, {"model.per_layer_model_projection": wide}, Split("outputs", (Width(wide),))
        )
        self.norm = Norm("model.per_layer_projection_norm", width, config.norm_epsilon)
        self.width = width

    def __call__(self, tokens: Array, x: Array, step: Step, dtype: str) -> Float[Array, "tokens layers width"]:
        projected = self.projection.matrix.all_outputs(self.projection(x, step))
        by_layer = step.scale(projected, decimals.power(x.shape[1], -0.5)).reshape(len(x), -1, self.width)
        normed = self.norm(by_layer, step).astype(jnp.float32).reshape(projected.shape)
        embedded = step.scale(self.embedding.matrix.take(tokens), rounded_root(self.width, dtype))
        return step.scale(normed + embedded, decimals.power(2, -0.5)).reshape(by_layer.shape)


class Gemma4(CausalLM):
    architectures: tuple[str, ...] = ("Gemma4ForCausalLM",)
    config: Gemma4Config

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields = fields.or_else(**_DEFAULTS, max_position_embeddings=131072, sliding_window=512)
        fields.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        fields.require("use_bidirectional_attention", None, "vision")  # which is among an image's tokens
        config = _with_sharing(_with_attention(fields), fields)
        cap = None if fields.get("final_logit_softcapping") is None else fields.number("final_logit_softcapping")
        fields = fields.or_else(hidden_size_per_layer_input=256, vocab_size_per_layer_input=262144)
        if width := fields.natural("hidden_size_per_layer_input", 0):
            fields.require("vocab_size_per_layer_input", config.vocabulary)
        if fields.flag("enable_moe_block", False):
            used = fields.count("top_k_experts", most=fields.count("num_experts"))
            config = config.with_experts(
                fields.replaced(num_experts_per_tok=used), fields.count("moe_intermediate_size")
            )
            config = dataclasses.replace(config, normalised_routing=True)
        return dataclasses.replace(config, logit_cap=cap, input_width=width, mlp_bias=False)

    def __init__(self, config: Gemma4Config) -> None:
        blocks = (Block(config, layer) for layer in range(config.layers))
        super().__init__(config, blocks, Norm("model.norm", config.hidden, config.norm_epsilon))
        self.inputs = LayerInputs(config) if config.input_width else None

    tensor_name = staticmethod(images.text_name)  # adapters for it are often made on a checkpoint with images

    def is_spare(self, tensor: str) -> bool:
        """Published checkpoints have keys' and values' weights even for the layers that share another's."""
        found, config = _OF_KEYS.match(tensor), self.config
        return found is not None and config.layers - config.sharing_layers <= int(found[1]) < config.layers

    @property
    def owners(self) -> tuple[int, ...]:
        return tuple(map(self.config.owner_of, range(self.config.layers)))

    def embed(self, tokens: Array, step: Step) -> Array:
        return step.scale(super().embed(tokens, step), rounded_root(self.config.hidden, self.dtype))

    def layer_inputs(self, tokens: Int[Array, " tokens"], x: Array, step: Step) -> Sequence[Array | None]:
        if self.inputs is None:
            return super().layer_inputs(tokens, x, step)
        return jnp.unstack(self.inputs(tokens, x, step, self.dtype), axis=1)


class Gemma4Unified(Gemma4):
    """The text model of the checkpoints that have no towers. It has neither per-layer inputs nor experts."""

    architectures = ("Gemma4UnifiedForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields = fields.or_else(max_position_embeddings=262144, sliding_window=1024)
        return super().read_config(fields.replaced(hidden_size_per_layer_input=0, enable_moe_block=False))


def _with_attention(fields: Fields) -> Gemma4Config:
    """The config with each type of layer's window, heads and angles."""
    count, keys_are_values = fields.count("num_hidden_layers", most=MOST_LAYERS), fields.flag("attention_k_eq_v", False)
    for name in ("rope_scaling", "partial_rotary_factor"):
        fields.require(name, None)
    fields = fields.replaced(rope_parameters=fields.get("rope_parameters") or _ROPES)
    fields.count("sliding_window")
    far, near = by_layer_type(fields, None)
    near.section("rope_scaling").require("long_factor", None)  # only the full layers' angles follow the context
    windows = Gemma4Config.read(far).with_windows(fields, lambda layer: bool((layer + 1) % 6)).windows
    windows = (*(windows or [None] * count)[:-1], None)  # as in transformers, the last layer sees everything
    sizes = _sizes_by_layer(fields, windows, keys_are_values)
    by_type = [{own for own, window in zip(sizes, windows, strict=True) if bool(window) == x} for x in (False, True)]
    if any(len(own) > 1 for own in by_type):
        raise CheckpointError(f"{fields.source}: per_layer_config must give the layers of one type the same heads")
    full, sliding = (
        Gemma4Config.read(own.replaced(num_key_value_heads=keys, head_dim=width))
        for own, [(keys, width)] in zip((far, near), (by_type[0], by_type[1] or by_type[0]), strict=True)
    )
    return dataclasses.replace(
        full,
        kv_heads=sliding.kv_heads,
        head_dim=sliding.head_dim,
        full_heads=None if full.head_sizes == sliding.head_sizes else full.head_sizes[0],
        windows=windows if any(windows) else (),
        local_rope=sliding.rope if any(windows) else None,
        keys_are_values=keys_are_values,
    )


def _sizes_by_layer(fields: Fields, windows: Sequence[int | None], keys_are_values: bool) -> list[tuple[int, int]]:
    """Each layer's number of key heads, and their width."""
    usual = fields.count("num_key_value_heads"), fields.count("head_dim", most=MOST_HEAD_DIM)
    if "per_layer_config" not in fields.values:
        keys = fields.count("num_global_key_value_heads", usual[0]) if keys_are_values else usual[0]
        return [usual if window else (keys, fields.count("global_head_dim", 512, MOST_HEAD_DIM)) for window in windows]
    listed, sizes = fields.section("per_layer_config"), [usual] * len(windows)
    for name in listed.values:
        if not re.fullmatch("[0-9]{1,9}", name) or int(name) >= len(windows):
            raise CheckpointError(f"{listed.source}: {name!r:.80} is not the number of one of {len(windows)} layers")
        own = listed.section(name)
        if others := sorted(own.values.keys() - {"num_key_value_heads", "head_dim"}):
            raise CheckpointError(f"{own.source}: only heads can differ by layer, not {others[0]!r:.80}")
        sizes[int(name)] = own.count("num_key_value_heads", usual[0]), own.count("head_dim", usual[1], MOST_HEAD_DIM)
    return sizes


def _with_sharing(config: Gemma4Config, fields: Fields) -> Gemma4Config:
    count, types = fields.natural("num_kv_shared_layers", 0), list(map(config.window_of, range(config.layers)))
    if set(types[: max(0, config.layers - count)]) != set(types):
        raise CheckpointError(
            f"{fields.source}: num_kv_shared_layers is {count}, which leaves a type of layer with no keys to share"
        )
    config = dataclasses.replace(config, sharing_layers=count)
    if count and fields.flag("use_double_wide_mlp", False):
        return dataclasses.replace(config, intermediate=2 * config.intermediate, narrow=config.intermediate)
    return config
