"""Joins the matrices that a slot has side by side, which a checkpoint may have quantised in different ways."""

from collections.abc import Sequence

import numpy as np

from samesay.model.checkpoints.layouts import grids
from samesay.quant import Matrix


def join(parts: Sequence[Matrix], stack: int | None, dtype: str) -> Matrix:
    """The parts end to end: in their own form if they share one, and otherwise widened to `dtype`.

    Parts that share an input must share its order too. Each matrix of a stack has an input of its own.
    """
    first, inputs = parts[0], parts[0].shape[1]
    orders = np.stack([np.arange(inputs, dtype=np.int32) if x.order is None else x.order for x in parts])
    orders = orders.reshape(stack or 1, -1, inputs)
    alike = all((x.form, x.widths) == (first.form, first.widths) for x in parts) and (orders == orders[:, :1]).all()
    if first.form == "dense" or not alike:
        return grids.dense(_joined([grids.as_floats(part, dtype) for part in parts]))
    rows = map(_joined, zip(*(part.arrays for part in parts), strict=True))
    return grids.matrix(first.form, rows, inputs, first.order if (orders == orders[0]).all() else orders[:, 0].copy())


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
