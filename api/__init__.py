"""Tilewright: declare, schedule, tune and export deep-learning primitives."""
