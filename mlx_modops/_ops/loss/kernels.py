"""Launch plans for cross entropy and the negative log likelihood."""

import itertools
import math
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.window import Shape
from mlx_modops._gpu import dialects
from mlx_modops._gpu.launcher import (
    MIN_INPUT_SIZE,
    Launch,
    ceil_div,
    fill_optional,
    get_dummy_array,
    get_vector_width,
)
from mlx_modops._gpu.subgroups import Subgroups

_GROUP_SIZE = 256
_RESIDENT_GROUPS = 4
# Packs that a thread prefetches per iteration.
_UNROLL = 4
# A row shorter than this is vectorized only by a width that divides its length.
_LONG_ROW_SIZE = 64
# The maximum thread groups per core. Further rows are covered by a grid-stride loop.
_MAX_GROUPS_PER_CORE = 32
# Iterations per thread in one partition of a row, in the backward pass.
_PARTITION_ITERATIONS = 2
# The divisor is replicated so that the launcher does not have to pad it.
_DIVISOR_COPIES = MIN_INPUT_SIZE


class Loss(NamedTuple):
    """A loss over the last axis.

    Attributes:
        takes_logits: Whether the scores are logits. Otherwise they are log-probabilities.
        dtype: The dtype of the result.
    """

    takes_logits: bool
    ignore_index: int
    reduction: str
    smoothing: float
    dtype: mx.Dtype


class Variant(NamedTuple):
    """The compile-time parameters: the dtypes, and the partitioning of a row across threads."""

    dtype: mx.Dtype
    target_dtype: mx.Dtype
    weight_dtype: mx.Dtype | None
    width: int
    subgroup_size: int

    @classmethod
    def from_inputs(cls, scores: mx.array, target: mx.array, weight: mx.array | None) -> "Variant":
        weight_dtype = None if weight is None else weight.dtype
        width, subgroup_size = _partition_row(scores.dtype, scores.shape[-1])
        return cls(scores.dtype, target.dtype, weight_dtype, width, subgroup_size)

    def find_min_class_count(self) -> int:
        """The smallest class count of this variant, with unaligned rows if it allows those."""
        lengths = (n for n in itertools.count(1) if _partition_row(self.dtype, n) == self[3:])
        return next(
            n for n in lengths if n > 2 * (self.width == 1) and (n < _LONG_ROW_SIZE or n % 2)
        )

    @property
    def has_probabilities(self) -> bool:
        return self.target_dtype not in (mx.int32, mx.int64)


def _partition_row(dtype: mx.Dtype, class_count: int) -> tuple[int, int]:
    """The vector width and the subgroup size."""
    width = get_vector_width(dtype, 0 if class_count >= _LONG_ROW_SIZE else class_count)
    return width, min(_GROUP_SIZE, 1 << max(0, (class_count // (width * _UNROLL)).bit_length() - 1))


class Plan(NamedTuple):
    """The launches for one shape. Each pass takes the scores, the target and an optional weight."""

    has_probabilities: bool
    forward_launch: Launch
    reduction_launch: Launch | None
    backward_launch: Launch

    def forward(self, *inputs: mx.array) -> Arrays:
        losses, saved = self.forward_launch(*self._fill_buffers(*inputs))
        if self.reduction_launch is None:
            return [losses, saved]
        total, divisor = self.reduction_launch(losses)
        return [total, saved, divisor]

    def compute_gradient(self, cotangent: mx.array, saved: Arrays, *inputs: mx.array) -> Arrays:
        return self.backward_launch(*self._fill_buffers(*inputs), cotangent, saved[0], saved[-1])

    def _fill_buffers(self, scores: mx.array, target: mx.array, weight: mx.array | None) -> Arrays:
        targets = (
            (get_dummy_array(mx.int32), target) if self.has_probabilities else (target, scores)
        )
        return [scores, *targets, fill_optional(weight, scores)]


def plan_launches(loss: Loss, variant: Variant, shape: Shape) -> Plan:
    row_count, class_count, reduces = math.prod(shape[:-1]), shape[-1], loss.reduction != "none"
    subgroups = Subgroups.from_min_size(variant.subgroup_size, _GROUP_SIZE)
    group_limit = dialects.get_dialect().core_count * _MAX_GROUPS_PER_CORE
    group_count = subgroups.count_groups(row_count, group_limit)
    partition_size = _PARTITION_ITERATIONS * _UNROLL * subgroups.size * variant.width
    partition_count = ceil_div(class_count, partition_size)

    def plan_launch(
        name: str, inputs: str, groups: int, dtype: mx.Dtype, **outputs: tuple[Shape, mx.Dtype]
    ) -> Launch:
        return Launch.plan(
            f"loss_{name}",
            inputs=f"scores targets probabilities weight {inputs}".split(),
            outputs=outputs,
            constants={
                "T": variant.dtype,
                "Index": mx.int32 if variant.has_probabilities else variant.target_dtype,
                "Probability": variant.target_dtype if variant.has_probabilities else variant.dtype,
                "Weight": variant.weight_dtype or variant.dtype,
                "Loss": dtype,
                "WIDTH": variant.width,
                "SUBGROUP_SIZE": subgroups.size,
                "UNROLL": _UNROLL // (1 + variant.has_probabilities),
                "TAKES_LOGITS": loss.takes_logits,
                "REDUCES": reduces,
                "IS_SMOOTHED": loss.smoothing > 0,
                "HAS_PROBABILITIES": variant.has_probabilities,
                "HAS_WEIGHT": variant.weight_dtype is not None,
            },
            sizes={
                "row_count": row_count,
                "class_count": class_count,
                "stride": group_count * subgroups.count_per_group,
                "partition_count": partition_count,
                "ignore_index": loss.ignore_index,
            },
            scalars={
                "confidence": 1 - loss.smoothing,
                "uniform_probability": loss.smoothing / class_count,
            },
            thread_count=groups * subgroups.group_size,
            group_size=subgroups.group_size,
            resident_groups=_RESIDENT_GROUPS,
        )

    min_row_count = _DIVISOR_COPIES // 2
    losses_spec = (
        ((max(group_count, min_row_count), 2), mx.float32) if reduces else (shape[:-1], loss.dtype)
    )
    saved_spec = (max(row_count * loss.takes_logits, min_row_count), 2), mx.float32
    reduction_launch = Launch.plan(
        "loss_reduction",
        inputs=["partial_sums"],
        outputs={"loss": ((), loss.dtype), "divisor": ((_DIVISOR_COPIES,), mx.float32)},
        constants={
            "Loss": loss.dtype,
            "SUBGROUP_SIZE": _GROUP_SIZE,
            "IS_MEAN": loss.reduction == "mean",
            "DIVISOR_COPIES": _DIVISOR_COPIES,
        },
        sizes={"group_count": group_count},
        thread_count=_GROUP_SIZE,
        group_size=_GROUP_SIZE,
    )
    return Plan(
        variant.has_probabilities,
        plan_launch(
            "forward", "", group_count, losses_spec[1], losses=losses_spec, saved=saved_spec
        ),
        reduction_launch if reduces else None,
        plan_launch(
            "backward",
            "cotangent saved divisor",
            ceil_div(row_count, subgroups.count_per_group) * partition_count,
            loss.dtype,
            gradient=(shape, variant.dtype),
        ),
    )
