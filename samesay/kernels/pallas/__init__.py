"""What the GPU's and the TPU's Pallas kernels have in common."""
