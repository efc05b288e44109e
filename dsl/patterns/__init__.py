"""Recognisers, which read a declaration in the terms that schedules of every back end use."""
