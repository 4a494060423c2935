"""Labelled data sets, by name or from files."""

from jaxae.datasets.loading import Dataset, load

__all__ = ["Dataset", "load"]
