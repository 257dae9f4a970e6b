"""The one shape in which XLA sees each operation, on each kind of chip. Changing one changes that chip's bits."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Shapes:
    rows: int  # in a tile of a matmul or a row operation
    strip: int  # the most weights that are widened at a time, so that they stay in a cache
    sampled: int  # rows in a tile of the sampler
    queries: int  # tokens in a tile of attention
    span: int  # the positions that such a tile takes at a time
    pairs: int  # of a tile and a span, side by side
    operands: tuple[str, ...]  # the types that the chip multiplies in; any other is widened to float32
    skips_padding: bool  # a GPU does not, since it waits for the host at each turn of a loop of unknown length
    heeds_barriers: bool  # XLA drops them for a CPU before it fuses
    as_stored: tuple[str, ...] = ()  # other types that it is quick in, given a whole matrix that needs no converting
    sequences: int = 1  # in a tile of a recurrence
    sums_columns: bool = True  # a CPU is many times quicker to multiply the matrix by a vector

    def operand(self, dtype: Any) -> jnp.dtype:
        return jnp.dtype(dtype if jnp.dtype(dtype).name in self.operands else jnp.float32)


_AMD_WITH_BFLOAT16 = "gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"
# Xeons from Sapphire Rapids on have instructions for bfloat16, with which XLA multiplies about three times as fast.
_STORED = ("bfloat16",) if "AVX512_SPR" in np.show_config("dicts")["SIMD Extensions"].get("found", ()) else ()
SHAPES = {
    "cpu": Shapes(
        32, 1 << 19, 1, 4, 64, 4, (), skips_padding=True, heeds_barriers=False, as_stored=_STORED, sums_columns=False
    ),
    "tpu": Shapes(128, 1 << 22, 8, 16, 256, 4, ("bfloat16",), skips_padding=True, heeds_barriers=True, sequences=2),
    "gpu": Shapes(
        128, 1 << 23, 16, 16, 256, 16, ("bfloat16", "float16"), skips_padding=False, heeds_barriers=True, sequences=8
    ),
    # Given a bfloat16 matrix, XLA would first copy all of it to float32, which is also too slow for tall tiles.
    "gpu without bfloat16": Shapes(
        32, 1 << 22, 16, 8, 256, 16, ("float16",), skips_padding=False, heeds_barriers=True, sequences=4
    ),
}


def chip_of(device: Any) -> str:
    """A key of `SHAPES`. A chip of an unknown kind is taken to be like an old GPU."""
    if device.platform in ("cpu", "tpu"):
        return device.platform
    capability = str(getattr(device, "compute_capability", ""))
    major = capability.partition(".")[0]
    is_new = int(major) >= 8 if major.isdigit() else capability.startswith(_AMD_WITH_BFLOAT16)
    return "gpu" if is_new else "gpu without bfloat16"
