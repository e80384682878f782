"""PyTorch's neural-network primitives on MLX, with PyTorch's results and fast gradients."""

from importlib import import_module
from typing import TYPE_CHECKING

from mlx_modops._core import backend as _backend  # noqa: F401

# isort: split
from mlx_modops import functional
from mlx_modops._core.export import exportable
from mlx_modops._core.kernel_mode import use_kernels

__all__ = [
    "accelerate",
    "checkpoint",
    "exportable",
    "functional",
    "load_torch",
    "nhwc",
    "nn",
    "use_kernels",
]

if TYPE_CHECKING:
    from mlx_modops import nhwc, nn
    from mlx_modops._core.state.checkpoint import checkpoint
    from mlx_modops._interop.accelerate.swap import accelerate
    from mlx_modops._interop.load_torch import load_torch
else:
    _LAZY_FUNCTIONS = {
        "accelerate": "_interop.accelerate.swap",
        "checkpoint": "_core.state.checkpoint",
        "load_torch": "_interop.load_torch",
    }

    def __getattr__(name: str) -> object:
        """The rest is imported at its first use: few programs need all of it."""
        if name in ("nhwc", "nn"):
            return import_module(f"{__name__}.{name}")
        if name in _LAZY_FUNCTIONS:
            return getattr(import_module(f"{__name__}.{_LAZY_FUNCTIONS[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
