"""4-bit codes, eight to a 32-bit word.

Byte `j` of a word holds code `j` in its low half and code `4 + j` in its high half. One mask then gives four
neighbouring codes as bytes, which is what dot-product instructions take, and any code is a shift and a mask away.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

_SHIFTS = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)

# NormalFloat: quantiles of a normal distribution, with an exact zero (Dettmers et al., QLoRA).
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
# E2M1: a sign, two bits of exponent and one of mantissa (the OCP's Microscaling Formats).
FP4_LEVELS = np.array([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


def pack(codes: Int[Array, "rows depth"]) -> UInt32[Array, "rows words"]:
    halves = codes.astype(jnp.uint8).reshape(len(codes), -1, 2, 4)
    return (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(codes), -1).view(jnp.uint32)


def unpack(words: UInt32[Array, "rows words"]) -> Int[Array, "rows depth"]:
    return (words[..., None] >> _SHIFTS[None, None] & 15).astype(jnp.int32).reshape(len(words), -1)
