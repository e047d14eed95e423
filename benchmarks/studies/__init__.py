"""Studies of the tasks beyond text tagging and classifying: each trains with default options and scores."""
