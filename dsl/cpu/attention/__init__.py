"""Rewriting attention as two contractions around an online softmax."""
