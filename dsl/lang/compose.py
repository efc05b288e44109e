"""Kernels that call other kernels."""

__all__: list[str] = []
