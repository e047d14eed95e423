"""A file a task: its examples, targets, results, metrics and defaults. NumPy only."""
