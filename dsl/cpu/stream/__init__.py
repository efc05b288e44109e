"""The steps of schedules that stream through memory: elementwise, rows and window."""
