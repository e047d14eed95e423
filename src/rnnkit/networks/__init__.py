"""Encoder, recurrent stack and head, put together for a task."""
