"""Backward propagation. The module named after a driver declares its gradients."""
