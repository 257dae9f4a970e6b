"""What a model family is built from.

A layer is made without weights: each parameter starts as a `Slot` that says which tensors of the checkpoint fill it.
"""

from samesay.cache.spec import Spec
from samesay.kernels.formulas import ClampedSwiglu
from samesay.kernels.interface import Routing
from samesay.model.layers.attention import Attention
from samesay.model.layers.block import Block
from samesay.model.layers.experts import Experts, Fused, Router, SharedExpert
from samesay.model.layers.linear import Linear
from samesay.model.layers.mlp import MLP
from samesay.model.layers.norm import Norm
from samesay.model.layers.pages import Page, Room, States
from samesay.model.layers.slots import Slot, Split
from samesay.model.layers.step import Lent, Step
from samesay.model.parallel.division import Units

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "ClampedSwiglu",
    "Experts",
    "Fused",
    "Lent",
    "Linear",
    "Norm",
    "Page",
    "Room",
    "Router",
    "Routing",
    "SharedExpert",
    "Slot",
    "Spec",
    "Split",
    "States",
    "Step",
    "Units",
]
