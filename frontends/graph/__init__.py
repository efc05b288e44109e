"""Graphs of primitives, partitioned into fused kernels."""
