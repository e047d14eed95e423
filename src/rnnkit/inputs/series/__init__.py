"""Numeric time series."""
