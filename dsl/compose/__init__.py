"""Kernels that call other kernels."""
