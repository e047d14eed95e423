"""Audio, as log-mel frames."""
