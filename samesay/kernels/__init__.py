"""Batch-invariant kernels: one interface, its backends for CPUs, GPUs and TPUs, and a plain JAX reference."""
