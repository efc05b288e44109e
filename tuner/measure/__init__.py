"""Building and timing configs in worker processes."""
