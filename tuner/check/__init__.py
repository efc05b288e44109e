"""Checking a kernel against its reference."""
