"""Which configs to try next: the search, its cost model and its budget."""
