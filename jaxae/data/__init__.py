"""From what users bring to batches: checks, sources, chunks and sharding."""
