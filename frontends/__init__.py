"""Whole models: graphs of primitives, and the PyTorch back end."""
