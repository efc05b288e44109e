"""Calling kernels with NumPy alone. Export copies these modules into every bundle."""
