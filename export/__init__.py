"""Bundles: exported kernels that need neither TVM nor Python."""
