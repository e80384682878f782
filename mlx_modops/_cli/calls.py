"""Binds the arguments in a record to its public function."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from types import ModuleType
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_modops import functional
from mlx_modops._cli.discovery import RECORDS
from mlx_modops._core.kernel_mode import use_kernels
from mlx_modops._core.window import Shape
from mlx_modops._ops._shared.records import Arguments, OpRecord

RESULT = "result"


class Call(NamedTuple):
    """A function and its keyword arguments. `inputs` get gradients, and `options` do not."""

    name: str
    function: Callable[..., Any]
    inputs: Mapping[str, mx.array]
    options: Mapping[str, Any]

    @property
    def label(self) -> str:
        return f"{self.name} of {'x'.join(map(str, next(iter(self.inputs.values())).shape))}"

    def infer_shape(self) -> Shape:
        with use_kernels("off"):
            return tuple(self.forward()[RESULT].shape)

    def forward(self) -> dict[str, mx.array]:
        """The result, and any indices and updated copies of running statistics."""
        running = {name: copy(each) for name, each in self.options.items() if "running_" in name}
        result = self.function(**{**self.inputs, **self.options, **running})
        if isinstance(result, tuple):
            return {RESULT: result[0], "indices": result[1]}
        return {RESULT: result} | {name: each for name, each in running.items() if each is not None}

    def run_vjp(self, cotangent: mx.array, seed: int | None = None) -> dict[str, mx.array]:
        """The outputs of `forward`, and gradients by input name. `seed` fixes a dropout mask."""
        outputs: dict[str, mx.array] = {}

        def compute_result(*arrays: mx.array) -> mx.array:
            inputs = dict(zip(self.inputs, arrays, strict=True))
            outputs.update(self._replace(inputs=inputs).forward())
            return outputs[RESULT]

        if seed is not None:
            mx.random.seed(seed)
        _, gradients = mx.vjp(compute_result, [*self.inputs.values()], [cotangent])
        return outputs | dict(zip(self.inputs, gradients, strict=True))


def bind_call(
    record: OpRecord, arguments: Arguments, dtype: mx.Dtype, interface: ModuleType = functional
) -> Call:
    """Lists and NumPy arrays become MLX arrays, and inputs other than coordinates get `dtype`."""
    inputs, options, op = {}, {}, getattr(interface, record.name)
    # `input` comes first, for the label and for the stock op of a workload.
    for name, value in sorted(arguments.items(), key=lambda item: item[0] != "input"):
        if isinstance(value, list):
            value = mx.array(value, mx.float32)
        elif isinstance(value, np.ndarray):
            value = mx.array(value.tolist())  # so that integers become int32
        is_float = isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)
        if is_float and name not in record.without_gradient:
            inputs[name] = value if name in record.coordinates else value.astype(dtype)
        else:
            options[name] = value
    if key := record.list_argument:
        return Call(record.name, lambda **arrays: op(**{key: [*arrays.values()]}), inputs, {})
    return Call(record.name, op, inputs, options)


def draw_kernel_calls(records: Iterable[OpRecord], dtype: mx.Dtype) -> Iterator[Call]:
    """The kernel samples, 3-D in float16 and otherwise 2-D, as each dtype builds its own kernels.

    Of ops that differ only in rank, such as `conv2d` and `conv3d`, the one of that rank runs.
    """
    rank = 3 if dtype == mx.float16 else 2
    for record in records:
        variant = RECORDS.get(re.sub(r"\dd$", f"{rank}d", record.name), record)
        if record.kernel_samples and variant.name == record.name:
            with mx.stream(mx.cpu):
                mx.random.seed(0)
                calls = [bind_call(record, each, dtype) for each in record.kernel_samples(rank)]
            yield from calls
