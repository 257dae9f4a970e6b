"""The kernels in plain JAX, written to be read and far too slow to serve: what the others are tested against."""

import dataclasses

from samesay.kernels import recurrence
from samesay.kernels.maths import PlainMaths
from samesay.kernels.panels import Panels
from samesay.kernels.reference import attention, matmul, routing, rows, sampling


@dataclasses.dataclass(frozen=True)
class Reference:
    """Implements `interface.Kernels`."""

    name = "reference"
    definition = None
    maths = PlainMaths()
    invariant = True
    tunable = False
    layout = Panels()

    grouped_matmul = staticmethod(matmul.grouped_matmul)
    matmul = staticmethod(matmul.matmul)
    rms_norm = staticmethod(rows.rms_norm)
    rotate = staticmethod(rows.rotate)
    recur = staticmethod(recurrence.scan)
    activate = staticmethod(rows.activate)
    soft_cap = staticmethod(rows.soft_cap)
    route = staticmethod(routing.route)
    to_pages = staticmethod(attention.to_pages)
    from_pages = staticmethod(attention.from_pages)
    to_history = staticmethod(attention.to_history)
    from_history = staticmethod(attention.from_history)
    packed_attention = staticmethod(attention.packed_attention)
    attention = staticmethod(attention.attention)
    draw = staticmethod(sampling.draw)
    temper = staticmethod(sampling.temper)
    logprobs = staticmethod(sampling.logprobs)
