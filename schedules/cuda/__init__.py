"""CUDA schedules, named as their spaces are."""
