"""The kernels in plain JAX: what the others are tested against, and what runs where there are no others."""

import dataclasses

from samesay.kernels.panels import Panels
from samesay.kernels.reference import attention, matmul, rows, sampling


@dataclasses.dataclass(frozen=True)
class Reference:
    """Implements `interface.Kernels`."""

    name = "reference"
    invariant = True
    layout = Panels()

    grouped_matmul = staticmethod(matmul.grouped_matmul)
    matmul = staticmethod(matmul.matmul)
    rms_norm = staticmethod(rows.rms_norm)
    rotate = staticmethod(rows.rotate)
    activate = staticmethod(rows.activate)
    soft_cap = staticmethod(rows.soft_cap)
    exp = staticmethod(rows.exp)
    to_pages = staticmethod(attention.to_pages)
    from_pages = staticmethod(attention.from_pages)
    attention = staticmethod(attention.attention)
    draw = staticmethod(sampling.draw)
    logprobs = staticmethod(sampling.logprobs)
