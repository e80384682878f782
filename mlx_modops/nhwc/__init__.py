"""Every function and layer in MLX's own layout: channels last, and weights `(O, ..., I)`."""

from mlx_modops.nhwc import functional, nn

__all__ = ["functional", "nn"]
