"""Schedule steps and lowering for NVIDIA GPUs."""
