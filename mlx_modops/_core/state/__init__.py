"""Keeps random state and buffers right under MLX's transforms."""
