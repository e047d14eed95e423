"""Readers of users' formats, and the model file. Nothing here imports PyTorch."""
