"""What to compute, as frozen data, and its text."""
