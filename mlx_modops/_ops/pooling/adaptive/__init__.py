"""Adaptive pooling."""
