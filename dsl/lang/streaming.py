"""Rows, windows and elementwise work: their patterns, and steps that stream through memory."""

__all__: list[str] = []
