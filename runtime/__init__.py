"""Compiled modules: linking, caching, loading and calling them. It imports no TVM."""
