"""The tuning database: its format, reading, writing, exchange and upkeep."""
