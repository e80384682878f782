"""Weighted sums of samples at given coordinates."""
