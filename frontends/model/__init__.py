"""Whole models: what the importers share, and the importer of PyTorch's exported programs."""
