"""Schedule steps that any GPU takes: launches, thread-level code and reductions."""
