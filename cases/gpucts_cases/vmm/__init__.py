"""The virtual memory calls of the CUDA driver and the HIP runtime, against a pure model."""
