"""Schedule steps and lowering for CPUs."""
