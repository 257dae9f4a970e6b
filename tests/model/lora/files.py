"""Adapters' files, as PEFT writes them."""

import numpy as np

from tests import tiny

PARTS = {"block_sparse_moe": ("w1", "w3", "w2"), "mlp": ("gate_proj", "up_proj", "down_proj")}


def pairs(shapes, rank=2, seed=0):
    """Random matrices for modules of these (outputs, inputs)."""
    rng = np.random.RandomState(seed)
    return {
        name: tuple(rng.normal(0, 0.1, shape).astype(np.float32) for shape in ((rank, inputs), (outputs, rank)))
        for name, (outputs, inputs) in shapes.items()
    }


def of_each_expert(module, count, hidden, wide):
    """The shapes of a mixture's modules in transformers 4, with its router."""
    shapes = dict(zip(PARTS[module.rpartition(".")[2]], [(wide, hidden), (wide, hidden), (hidden, wide)], strict=True))
    each = {f"{module}.experts.{number}.{part}": x for number in range(count) for part, x in shapes.items()}
    return each | {f"{module}.gate": (count, hidden)}


def write(folder, pairs, others=(), **settings):
    folder.mkdir(exist_ok=True)
    tensors = {
        f"{name}.lora_{half}.weight": x for name, own in pairs.items() for half, x in zip("AB", own, strict=True)
    }
    tensors = {f"base_model.model.{name}": x for name, x in (tensors | dict(others)).items()}
    tiny.save_file(tensors, folder / "adapter_model.safetensors")
    tiny.write_json(folder / "adapter_config.json", {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2} | settings)
    return folder
