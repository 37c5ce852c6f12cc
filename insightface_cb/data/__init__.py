"""Data sets: reading, sampling, aligning and packing them."""
