"""Sparse dictionaries on a network's activations: their losses, training and analysis."""
