"""Helpers for programs that run an exported graph themselves."""
