"""Rewriting a contraction as stages over register tiles."""
