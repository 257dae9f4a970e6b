"""SmolLM3 is Llama with some layers that give their tokens no position."""

import dataclasses

from samesay.errors import CheckpointError
from samesay.model.config import Config
from samesay.model.families.llama import Llama
from samesay.model.files.fields import Fields


class SmolLM3(Llama):
    architectures = ("SmolLM3ForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields = fields.or_else(
            num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True
        )
        config, every = super().read_config(fields), fields.count("no_rope_layer_interval", 4)
        # In spite of its name, this lists a 1 for each layer that does rotate.
        rotates = fields.get("no_rope_layers") or [(layer + 1) % every for layer in range(config.layers)]
        if not isinstance(rotates, list) or len(rotates) < config.layers:
            raise CheckpointError(f"{fields.source}: no_rope_layers must list a 0 or 1 for {config.layers} layers")
        unrotated = tuple(layer for layer in range(config.layers) if not rotates[layer])
        config = dataclasses.replace(config, unrotated_layers=unrotated)
        return config.with_windows(fields, lambda i: i in unrotated and fields.flag("use_sliding_window", False))
