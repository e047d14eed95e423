"""A file a kind of output, with its loss."""
