"""The model file, and the safe writing of any output. Nothing here imports PyTorch."""
