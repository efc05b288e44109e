"""The steps of a schedule for an NVIDIA GPU."""

__all__: list[str] = []
