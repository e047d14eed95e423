"""The task `regress`: predicts one number for a text, recording, series, image or video."""
