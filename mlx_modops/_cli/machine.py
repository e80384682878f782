"""The header of the report: the device, the OS and package versions."""

import platform
from importlib import metadata

import mlx.core as mx
import numpy as np

from mlx_modops._core.kernel_mode import allows_tf32, get_kernel_mode
from mlx_modops._gpu import dialects
from mlx_modops._ops.conv.routes.selection import get_backend


def describe_machine() -> dict[str, str]:
    device, macos = mx.device_info(), platform.mac_ver()[0]
    name, architecture = device.get("device_name", "unknown"), device.get("architecture")
    return {
        "Device": f"{name} ({architecture})" if architecture else str(name),
        "Backend": get_backend()
        + (", TF32 allowed" if dialects.has_gpu() and allows_tf32() else ""),
        "Kernels": _describe_kernel_mode(),
        "OS": f"macOS {macos}" if macos else platform.platform(),
        "Python": platform.python_version(),
        "MLX": _get_version("mlx"),
        "NumPy": np.__version__,
        "mlx-modops": _get_version("mlx-modops"),
    }


def _describe_kernel_mode() -> str:
    if not dialects.has_gpu():
        return "not checked, as no GPU is in use"
    if get_kernel_mode() == "off":
        return "not checked, as MLX_MODOPS_KERNELS is off"
    return "required, so a fallback is a failure"


def _get_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown (not installed as a package)"
