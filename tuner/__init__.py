"""Building, checking, timing, searching and exporting."""
