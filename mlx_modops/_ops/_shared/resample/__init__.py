"""Applies a resampling matrix to each spatial axis."""
