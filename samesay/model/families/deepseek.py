"""DeepSeek-V3, and Kimi-K2 and Moonlight, which are of its kind: latent attention, and experts chosen in groups."""

import dataclasses
from typing import Any, cast

from samesay import decimals
from samesay.errors import CheckpointError
from samesay.kernels.interface import Routing
from samesay.model.config import MOST_HEAD_DIM, Config
from samesay.model.families.llama import Llama
from samesay.model.files.fields import Fields
from samesay.model.heads import MultiToken
from samesay.model.layers import MLP, Experts, Norm, Router
from samesay.model.layers.latent import LatentAttention, LatentSizes
from samesay.model.rope import parameters_of

# Those of transformers, for a config that leaves a field out.
_DEFAULTS: dict[str, Any] = {"max_position_embeddings": 4096, "q_lora_rank": 1536, "first_k_dense_replace": 3}
_DEFAULTS |= {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
_DEFAULTS |= {"rope_interleave": True, "norm_topk_prob": True}


@dataclasses.dataclass(frozen=True)
class DeepseekConfig(Config):
    """DeepSeek-V3's config, whose `head_dim` is the rotated part of a head."""

    latent: LatentSizes = LatentSizes(1, None, 1, 1)  # noqa: RUF009
    expert_groups: int = 1
    expert_groups_used: int = 1  # by each token
    routing_scale: float = 1
    shared_experts: int = 0


class DeepseekV3(Llama):
    architectures = ("DeepseekV3ForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields = fields.or_else(**_DEFAULTS)
        for name, *implemented in (
            ("hidden_act", "silu", "swish"),
            ("num_key_value_heads", fields.count("num_attention_heads")),
            ("scoring_func", "sigmoid"),
            ("topk_method", "noaux_tc"),
            ("moe_layer_freq", 1),
            ("mlp_bias", False),
        ):
            fields.require(str(name), *implemented)
        rotated, key_dim, value_dim, latent = (
            fields.count(name, default, MOST_HEAD_DIM)
            for name, default in (
                ("qk_rope_head_dim", 64),
                ("qk_nope_head_dim", 128),
                ("v_head_dim", 128),
                ("kv_lora_rank", 512),
            )
        )
        query_latent = None if fields.get("q_lora_rank") is None else fields.count("q_lora_rank")
        config = DeepseekConfig.read(fields.replaced(head_dim=rotated))
        experts = fields.replaced(num_experts=fields.count("n_routed_experts"), num_local_experts=None)
        config = dataclasses.replace(
            config.with_experts(experts, fields.count("moe_intermediate_size", 2048)),
            latent=LatentSizes(latent, query_latent, key_dim, value_dim, fields.flag("rope_interleave", False)),
            query_scale=decimals.power(key_dim + rotated, -0.5) * _sharpening(parameters_of(fields)),
            dense_layers=tuple(range(min(config.layers, fields.natural("first_k_dense_replace")))),
            normalised_routing=fields.flag("norm_topk_prob", False),
            expert_groups=fields.count("n_group", 1),
            expert_groups_used=fields.count("topk_group", 1),
            routing_scale=fields.number("routed_scaling_factor", 2.5),
            shared_experts=fields.natural("n_shared_experts", 0),
        )
        _check_groups(config, fields.source)
        return config

    @staticmethod
    def attention(config: Config, layer: int, name: str) -> Any:
        return LatentAttention(config, cast(DeepseekConfig, config).latent, name)

    @staticmethod
    def mlp(config: Config, layer: int, block: str) -> MLP | Experts:
        own, name = cast(DeepseekConfig, config), f"{block}.mlp"
        if layer in own.dense_layers:
            return MLP.named(own, name)
        routing = Routing(own.experts_used, own.normalised_routing, True, own.expert_groups, own.expert_groups_used)
        bias, width = f"{name}.gate.e_score_correction_bias", own.shared_experts * own.expert_width
        router = Router(own, f"{name}.gate", routing, selection_bias=bias, scale=own.routing_scale)
        shared = MLP.named(own, f"{name}.shared_experts", width=width) if width else None
        return Experts(own, name, router=router, shared=shared)

    def multi_token_head(self) -> MultiToken:
        config, name = self.config, f"model.layers.{self.config.layers}"
        token, feature, last = (
            Norm(f"{name}.{part}", config.hidden, config.norm_epsilon)
            for part in ("enorm", "hnorm", "shared_head.norm")
        )
        return MultiToken(config, token, feature, f"{name}.eh_proj", self._block(config, config.layers), last)

    def is_spare(self, tensor: str) -> bool:
        """Whether a tensor is of the layer after the last, which was trained to predict a second token."""
        return tensor.startswith(f"model.layers.{self.config.layers}.")


def _sharpening(rope: Fields) -> float:
    """What YaRN's mscale_all_dim multiplies every score by."""
    if rope.text("rope_type", rope.text("type", "default")) == "default" or not rope.get("mscale_all_dim"):
        return 1
    gain = 1 + 0.1 * rope.number("mscale_all_dim") * decimals.log(max(rope.number("factor"), 1))
    return gain * gain


def _check_groups(config: DeepseekConfig, source: str) -> None:
    groups, used = config.expert_groups, config.expert_groups_used
    each, left = divmod(config.experts, groups)
    if left or (groups > 1 and each < 2):
        raise CheckpointError(
            f"{source}: n_group is {groups}, but must cut {config.experts} experts into equal groups of two or more"
        )
    if used > groups or used * each < config.experts_used:
        raise CheckpointError(
            f"{source}: topk_group is {used}, but must be at most {groups}, "
            f"and so many groups must hold a token's {config.experts_used} experts"
        )
