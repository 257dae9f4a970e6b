"""Tensor parallelism over a mesh."""
