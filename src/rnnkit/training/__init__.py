"""The training loop that all tasks share, with data preparation, validation and checkpoints."""
