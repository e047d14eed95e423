"""A file a kind of input: features in, a vector a step out."""
