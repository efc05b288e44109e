"""A file of intrinsics for each instruction set."""
