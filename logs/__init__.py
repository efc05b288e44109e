"""Tuning results as JSON Lines: the knowledge that every search starts from."""
