"""Instruction sets, the machines that run them, and their back ends."""
