"""From a user's inputs to ragged batches of arrays. NumPy only."""
