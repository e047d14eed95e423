"""The task `regress`: predicts one number for a text, recording, series, image or video, or one for each step."""
