"""The network that every task uses, and the base classes of its encoder and its head."""
