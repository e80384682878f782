"""Embedding."""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_modops._core.arguments import (
    check_addressable,
    check_array,
    get_float_dtype,
    parse_flag,
    parse_float,
    parse_int,
)
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.state.guards import (
    Update,
    apply_updates,
    can_update,
    commit_updates,
    is_recomputing,
)
from mlx_modops._core.state.transforms import is_tracing
from mlx_modops._ops.embedding.kernels import Lookup
from mlx_modops._ops.embedding.op import plan_embedding, renormalize_rows

# The subject and the advice of the error for a lost update.
TABLE_UPDATE = "weight by max_norm", "In evaluation mode, a table with no other use needs neither"


def embedding(
    input: mx.array,
    weight: mx.array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> mx.array:
    """Looks up a row of `weight` for each id. The gradient is summed in float32.

    Args:
        input: Integer ids of any shape. An out-of-range or negative id gives a row of NaN.
        weight: `(num_embeddings, embedding_dim)`.
        padding_idx: A row that gets no gradient. A negative one counts from the end.
        max_norm: Looked-up rows with a larger norm are first rescaled to it, in place in `weight`.
            The gradient ignores the rescaling. Where `mx.compile` or `mx.vmap` would lose the
            update, only the result is rescaled.
        norm_type: The order of that norm.
        scale_grad_by_freq: Whether to divide each row's gradient by its id's count in `input`.
        sparse: Must be False, as MLX has no sparse arrays.

    Returns:
        `(*input.shape, embedding_dim)`.
    """
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    output = look_up_rows(input, weight, *options)
    if max_norm is None or not can_renormalize(weight, input):
        return output
    renormalized = renormalize_rows(weight, float(max_norm), float(norm_type), input)
    return commit_table("embedding", output, [Update(weight, ..., weight, renormalized)])


def look_up_rows(input: mx.array, weight: mx.array, *options: object) -> mx.array:
    """As `embedding`, but `max_norm` scales only the result."""
    return run_cached_plan(_plan_call, "embedding", (weight, input), *options)


def can_renormalize(weight: mx.array, input: mx.array) -> bool:
    """Whether the active transforms, if any, would preserve an update of `weight`."""
    return not is_tracing() or is_recomputing() or can_update(weight, input)


def commit_table(op: str, output: mx.array, updates: Sequence[Update]) -> mx.array:
    if is_recomputing():  # the rest of the recomputation may read the table
        apply_updates(updates)
    return commit_updates(op, *TABLE_UPDATE, output, updates)


def _plan_call(
    op: str,
    weight: mx.array,
    input: mx.array,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Executor:
    check_ids(op, input)
    get_float_dtype(op, "weight", weight)
    if weight.ndim != 2:
        raise ValueError(
            f"{op}: weight must have shape (num_embeddings, embedding_dim), got {weight.shape}"
        )
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    lookup = parse_lookup_options(op, len(weight), *options)
    check_addressable(op, weight=weight.shape, output=(*input.shape, weight.shape[1]))
    executor = plan_embedding(lookup, weight, input)
    if max_norm is None:
        return executor
    return lambda table, ids: renormalize_rows(
        executor(table, ids), float(max_norm), float(norm_type)
    )


def check_ids(op: str, input: mx.array) -> None:
    if not mx.issubdtype(check_array(op, "input", input).dtype, mx.integer):
        raise TypeError(f"{op}: input must hold integer ids, got {input.dtype}")


def parse_lookup_options(
    op: str,
    row_count: int,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Lookup:
    if parse_flag(op, "sparse", sparse):
        raise ValueError(f"{op}: sparse must be False, as MLX has no sparse gradients, got True")
    if max_norm is not None:
        parse_float(op, "max_norm", max_norm, 0, math.inf)
    parse_float(op, "norm_type", norm_type, 0, math.inf)
    padding_index = -1
    if padding_idx is not None:
        padding_index = parse_int(op, "padding_idx", padding_idx, minimum=-row_count)
        if padding_index >= row_count:
            raise ValueError(
                f"{op}: padding_idx must be one of the {row_count} rows, got {padding_index}"
            )
        padding_index %= row_count
    return Lookup(padding_index, parse_flag(op, "scale_grad_by_freq", scale_grad_by_freq))
