"""The schedules for the matrix units of Intel's GPUs."""
