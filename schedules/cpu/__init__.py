"""CPU schedules, named as their spaces are."""
