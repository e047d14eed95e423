"""The data that comes with rnnkit."""
