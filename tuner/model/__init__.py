"""The cost model: a scheduled program's features, its estimated time, and the correction to it."""
