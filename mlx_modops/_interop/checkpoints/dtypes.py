"""Decodes the elements of each dtype, by its name in PyTorch, into NumPy arrays without loss."""

from functools import lru_cache
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

type NumPyArray = npt.NDArray[Any]
type ByteOrder = Literal["<", ">"]

# Mantissa bits, exponent bias, and the codes of non-finite values.
_FLOAT8_FORMATS: dict[str, tuple[int, int, dict[int, float]]] = {
    "float8_e4m3fn": (3, 7, dict.fromkeys([0x7F, 0xFF], np.nan)),
    "float8_e4m3fnuz": (3, 8, {0x80: np.nan}),
    "float8_e5m2": (
        2,
        15,
        {0x7C: np.inf, 0xFC: -np.inf} | dict.fromkeys([0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF], np.nan),
    ),
    "float8_e5m2fnuz": (2, 16, {0x80: np.nan}),
}
_NUMPY_DTYPES = (
    *(f"{kind}{bit_count}" for kind in ("int", "uint") for bit_count in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
)

# The NumPy dtype that holds the bits of each supported dtype.
RAW_DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _NUMPY_DTYPES},
    **dict.fromkeys(["bool", "float8_e8m0fnu", *_FLOAT8_FORMATS], np.dtype("uint8")),
    "bfloat16": np.dtype("uint16"),
}


def get_dtype_name(dtype: np.dtype[Any]) -> str:
    """MLX writes bfloat16 to .npz files as two untyped bytes."""
    return "bfloat16" if dtype == np.dtype("V2") else dtype.name


def is_numpy_dtype(dtype: str) -> bool:
    return not dtype.startswith(("bfloat16", "float8"))


def decode_elements(raw: NumPyArray, dtype: str) -> NumPyArray:
    """Converts an array of `RAW_DTYPES[dtype]`. bfloat16 and float8 become float32."""
    if dtype == "bfloat16":
        bits = raw.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    if dtype.startswith("float8"):
        return np.asarray(_build_float8_table(dtype)[raw])
    return raw.astype(dtype, copy=False)


@lru_cache(8)
def _build_float8_table(dtype: str) -> NumPyArray:
    codes = np.arange(256)
    if dtype == "float8_e8m0fnu":
        return np.where(codes == 0xFF, np.nan, 2.0 ** (codes - 127)).astype(np.float32)
    mantissa_bits, bias, non_finite = _FLOAT8_FORMATS[dtype]
    exponents, mantissas = np.divmod(codes & 0x7F, 2**mantissa_bits)
    significands = (exponents > 0) + mantissas / 2**mantissa_bits
    values = np.where(codes & 0x80, -1, 1) * significands * 2.0 ** (np.maximum(exponents, 1) - bias)
    values[list(non_finite)] = list(non_finite.values())
    return np.asarray(values, np.float32)
