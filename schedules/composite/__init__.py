"""Schedules that call other kernels, and so serve every target."""
