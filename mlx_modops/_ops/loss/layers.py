"""Loss layers."""

import mlx.core as mx

from mlx_modops._core.arguments import get_float_dtype, parse_float
from mlx_modops._core.modules.module import Layer
from mlx_modops._ops.loss.functional import check_loss_options, cross_entropy, nll_loss


class _ClassLoss(Layer):
    _buffers = frozenset({"weight"})

    def __init__(
        self,
        weight: mx.array | None = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        layer_name = type(self).__name__
        check_loss_options(layer_name, size_average, ignore_index, reduce, reduction)
        if weight is not None:
            get_float_dtype(layer_name, "weight", weight)
        self.weight = weight
        self.ignore_index = ignore_index
        self.reduction = reduction


class NLLLoss(_ClassLoss):
    """Applies `functional.nll_loss`. The class `weight` is saved with it but never trained."""

    def forward(self, input: mx.array, target: mx.array) -> mx.array:
        return nll_loss(
            self._context,
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
        )


class CrossEntropyLoss(_ClassLoss):
    """Applies `functional.cross_entropy`. The class `weight` is saved with it but never trained."""

    def __init__(
        self,
        weight: mx.array | None = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction)
        self.label_smoothing = parse_float(
            "CrossEntropyLoss", "label_smoothing", label_smoothing, 0, 1
        )

    def forward(self, input: mx.array, target: mx.array) -> mx.array:
        return cross_entropy(
            self._context,
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
