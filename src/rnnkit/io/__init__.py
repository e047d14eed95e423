"""Readers of users' files and of examples in memory. Nothing here imports PyTorch."""
