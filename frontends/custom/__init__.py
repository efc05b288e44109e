"""Operators that users declare in their own files."""
