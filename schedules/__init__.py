"""The schedules, a folder each: `space.py` has the knobs, and `schedule.py` the steps.

Only `schedule.py` imports TVM, so queries can use the registry on a machine that has none.
"""
