"""Tuning a model or a graph as a whole."""
