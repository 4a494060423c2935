"""Minimising a function of a pytree. Nothing here sees a data source or an autoencoder."""
