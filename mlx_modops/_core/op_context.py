"""Each op takes an `OpContext` as its first argument, and its public functions bind one."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Concatenate, NamedTuple

import mlx.core as mx

from mlx_modops._core.arguments import check_nonempty, get_float_dtype
from mlx_modops._core.layout import SPATIAL_AXES, Layout
from mlx_modops._core.window import Shape


class OpContext(NamedTuple):
    """An op's name for error messages, its layout, and its spatial rank, or 0 if that varies."""

    op: str
    layout: Layout
    rank: int = 0

    def format_shapes(self, text: str) -> str:
        """As `Layout.format_shapes`, and the text may name `{rank}` and the `{spatial}` axes."""
        return self.layout.format_shapes(
            text.format(rank=self.rank, spatial=SPATIAL_AXES.get(self.rank))
        )

    def split_shape(self, shape: Shape) -> tuple[Shape, int, Shape]:
        return self.layout.split_shape(shape, self.rank)

    def is_batched(self, input: mx.array) -> bool:
        """Validate the dtype and shape of `input`, and return whether it has a batch axis."""
        op, rank = self.op, self.rank
        get_float_dtype(op, "input", input)
        if input.ndim not in (rank + 1, rank + 2):
            shapes = self.format_shapes("(N | C | {spatial}) or (| C | {spatial})")
            raise ValueError(f"{op}: input must have shape {shapes}, got {input.shape}")
        check_nonempty(op, input.shape, rank + 1)
        return input.ndim == rank + 2


def bind_context[**Arguments, Result](
    function: Callable[Concatenate[OpContext, Arguments], Result],
    layout: Layout,
    rank: int = 0,
    stem: str = "",
) -> Callable[Arguments, Result]:
    """The public function: `function` with its context bound, and its own name and docstring."""
    context = OpContext((stem or function.__name__) + (f"{rank}d" if rank else ""), layout, rank)
    bound_method = MethodType(function, context)

    def bound(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(context, *arguments, **keywords)
        except TypeError:
            # Python's own message would name the private function, and count its context argument.
            try:
                inspect.signature(bound_method).bind(*arguments, **keywords)
            except TypeError as error:
                raise TypeError(f"{context.op}: {error}") from None
            raise

    bound.__name__ = bound.__qualname__ = context.op
    bound.__module__ = (
        "mlx_modops.nhwc.functional" if layout.is_channels_last else "mlx_modops.functional"
    )
    bound.__doc__ = context.format_shapes(function.__doc__ or "")
    vars(bound)["__wrapped__"] = bound_method
    return bound


def bind_each_rank[**Arguments, Result](
    function: Callable[Concatenate[OpContext, Arguments], Result], layout: Layout, stem: str = ""
) -> list[Callable[Arguments, Result]]:
    """The public functions for one, two and three spatial axes, named after it or `stem`."""
    return [bind_context(function, layout, rank, stem) for rank in SPATIAL_AXES]
