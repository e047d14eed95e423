"""The task `keywords`: the key phrases of a document, best first."""
