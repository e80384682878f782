"""Imports MLX first. Without a backend on Linux, its own error names only a missing file."""

try:
    import mlx.core  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"mlx_modops cannot load MLX ({error}). On Linux, MLX needs a backend: install this "
        'library with the extra cpu, cuda12 or cuda13, as in pip install ".[cpu]", or run '
        'pip install "mlx[cpu]"'
    ) from error
