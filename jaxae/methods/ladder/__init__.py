"""The ladder network: a classifier whose every layer also learns to denoise."""
