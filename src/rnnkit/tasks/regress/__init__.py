"""The task `regress`: a number for a whole item."""
