"""Helpers that the tests share."""

from support.kernels import assert_right, assert_sampled_configs_right, machine_or_skip

__all__ = ["assert_right", "assert_sampled_configs_right", "machine_or_skip"]
