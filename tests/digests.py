"""A hash of every stored byte of a model, independent of its fingerprint."""

import jax
import numpy as np
import xxhash

from samesay.model.parameters import is_matrix, parameters, plain_rows

CHECKPOINT_V1 = "xxh3:98642cce984013ff37535f82fc721913"  # the fixture's, as its manifest has it


def weights_digest(model):
    digest = xxhash.xxh3_128()
    for _, value in parameters(model):
        rows = plain_rows(value) if is_matrix(value) else [value]
        arrays = dict(zip(("values", "scales", "zeros"), rows, strict=False)) | {"order": getattr(value, "order", None)}
        for array in jax.tree.leaves(arrays):
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return f"xxh3:{digest.hexdigest()}"
