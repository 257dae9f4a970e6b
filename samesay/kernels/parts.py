"""The parts of a backend, by the names that warnings and records use. Each is probed, and replaced, by itself."""

from samesay.kernels.quantised import WIDEN

MATMULS = {form: f"{form} matmul" for form in WIDEN}
ATTENTION, ROWS, ROUTING, SAMPLING = "attention", "row operations", "routing", "sampling"
DELTA_RULE = "delta rule"
