"""Autoencoders for tables, on the cells that `Columns` reads."""
