"""Published recurrences, each written as one natural PyTorch step, and their speed under `rnnkit.scan`."""
