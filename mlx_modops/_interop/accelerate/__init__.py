"""Swaps the stock layers of an `mlx.nn` model."""
