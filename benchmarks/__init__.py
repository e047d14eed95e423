"""Speed and quality beside the peers."""
