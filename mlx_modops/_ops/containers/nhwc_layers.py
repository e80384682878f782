"""`Sequential` with the interface of `mlx.nn`."""

from typing import Any

import mlx.nn

from mlx_modops._ops._shared.fusion import run_sequential


class Sequential(mlx.nn.Sequential):
    """Calls its `layers` in order, fusing each norm with the activation that follows it."""

    def __call__(self, x: Any) -> Any:
        return run_sequential(self.layers, x)
