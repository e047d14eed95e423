"""The task `tag`: a tag for each token, the spans that the tags mark, and optionally a label for the whole item."""
