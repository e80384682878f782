"""Decides for each call of a swapped layer whether this library's op or the stock code runs."""

from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as stock

from mlx_modops._core.arguments import FLOAT_DTYPES
from mlx_modops._core.limits import INDEX_LIMIT

_HALF_DTYPES = frozenset({mx.float16, mx.bfloat16})


class SwappedLayer(stock.Module):
    """The choice precedes the call, so that every exception propagates.

    The stock code runs if the call is outside our op's domain, or if it is as fast and as accurate.
    """

    def __call__(self, x: Any) -> Any:
        return self._call_own_op(x) if self._uses_own_op(x) else self._call_stock(x)

    def _uses_own_op(self, x: object) -> bool:
        return (
            isinstance(x, mx.array)
            and (self._is_faster(x) or self._is_stock_inaccurate(x))
            and not self._needs_stock(x)
        )

    def _is_faster(self, x: mx.array) -> bool:
        """Whether our op is faster than the stock layer, forward and backward, for `x`."""
        return True

    def _needs_stock(self, x: mx.array) -> bool:
        """Whether our op refuses a call that the stock layer may accept, or the reverse."""
        return x.size > INDEX_LIMIT or not self._get_dtypes(x).issubset(FLOAT_DTYPES)

    def _accumulates_in_half(self) -> bool:
        """Whether the stock code computes sums or statistics in the dtype of half arrays."""
        return False

    def _is_stock_inaccurate(self, x: mx.array) -> bool:
        return not _HALF_DTYPES.isdisjoint(self._get_dtypes(x)) and self._accumulates_in_half()

    def _call_own_op(self, x: mx.array) -> mx.array:
        raise NotImplementedError

    def _call_stock(self, x: Any) -> Any:
        """In float32 where half precision is inaccurate, but with the stock layer's dtypes."""
        if not (isinstance(x, mx.array) and self._is_stock_inaccurate(x)):
            return super().__call__(x)
        upcast = {name: _upcast(each) for name, each in self.items() if isinstance(each, mx.array)}
        float32_layer = copy(self)
        dict.update(float32_layer, upcast)
        output = super(SwappedLayer, float32_layer).__call__(_upcast(x))
        # This graph is never evaluated.
        dtype = super().__call__(x).dtype
        for name, array in upcast.items():
            if float32_layer[name] is not array:
                self[name] = float32_layer[name].astype(self[name].dtype)
        return output.astype(dtype)

    def _get_dtypes(self, x: mx.array) -> set[mx.Dtype]:
        """The dtypes of `x` and of the layer's arrays."""
        return {each.dtype for each in (x, *self.values()) if isinstance(each, mx.array)}

    @staticmethod
    def get_swap_blocker(layer: stock.Module) -> str | None:
        """The reason why `layer` cannot be swapped, or None."""
        return None


def _upcast(array: mx.array) -> mx.array:
    return array.astype(mx.float32) if array.dtype in _HALF_DTYPES else array
