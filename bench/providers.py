"""Runs a workload on one implementation, for its outputs, time and peak memory."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import mlx.core as mx
import torch

from bench.definitions import PYTORCH
from bench.results import Metrics
from bench.workloads.base import MlxOp, Workload
from mlx_modops import functional, nhwc, use_kernels
from mlx_modops._cli import timing


def get_torch_device() -> torch.device:
    """PyTorch's name for MLX's default device."""
    if mx.default_device().type == mx.cpu:
        return torch.device("cpu")
    return torch.device("mps" if mx.metal.is_available() else "cuda")


def convert_to_mlx(tensor: torch.Tensor) -> mx.array:
    """In float32, int32 or bool."""
    array = mx.array(tensor.detach().contiguous().cpu().numpy())
    dtype = mx.int32 if array.dtype == mx.int64 else array.dtype
    # The sum moves the values from host-visible memory to where an op would leave them.
    return (array + mx.zeros(array.shape, mx.int32)).astype(dtype)


def time_torch_step(step: Callable[[], object], loop_seconds: float) -> float:
    synchronize = torch.get_device_module(get_torch_device()).synchronize
    return timing.time_steps(step, synchronize, loop_seconds)


def measure_torch_memory(step: Callable[[], object]) -> Metrics:
    """The peak of one step beyond its inputs. Only PyTorch's CUDA allocator counts it."""
    if get_torch_device().type != "cuda":
        return {}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return {"memory_mb": (torch.cuda.max_memory_allocated() - before) / 1e6}


class Inputs:
    """A workload's arguments, then a cotangent. Floats are float32, rounded to its dtype."""

    def __init__(self, workload: Workload) -> None:
        torch.manual_seed(0)
        device = get_torch_device()
        inputs = [torch.randn(shape, device=device) * std for shape, std in workload.inputs]
        arguments = workload.prepare(*inputs) if workload.prepare else inputs
        dtype, self.workload = getattr(torch, workload.dtype), workload
        self.tensors = [
            (each.to(dtype).float() if each.is_floating_point() else each).contiguous()
            for each in (*arguments, torch.randn_like(workload.call(PYTORCH, *arguments)))
        ]
        excluded = {len(arguments) if index == -1 else index for index in workload.layout_free}
        self.is_image = [each.ndim > 2 and i not in excluded for i, each in enumerate(self.tensors)]

    @cached_property
    def arrays(self) -> list[mx.array]:
        arrays = list(map(convert_to_mlx, self.tensors))
        mx.eval(arrays)
        return arrays


class TorchProvider:
    def __init__(self, inputs: Inputs, dtype: str, channels_last: bool) -> None:
        def convert(tensor: torch.Tensor, is_image: bool) -> torch.Tensor:
            target = getattr(torch, dtype) if tensor.is_floating_point() else tensor.dtype
            tensor = tensor.to(get_torch_device(), target, copy=True)
            if channels_last and is_image:
                tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
            return tensor

        self._op = partial(inputs.workload.call, PYTORCH)
        *self._arguments, self._cotangent = map(convert, inputs.tensors, inputs.is_image)
        self._inputs = [x.requires_grad_() for x in self._arguments[: len(inputs.workload.inputs)]]

    def run_step(self, backward: bool) -> Sequence[torch.Tensor]:
        with torch.set_grad_enabled(backward):
            output = self._op(*self._arguments)
        gradients = torch.autograd.grad(output, self._inputs, self._cotangent) if backward else ()
        return [output, *gradients]

    def compute_outputs(self) -> list[mx.array]:
        return [convert_to_mlx(output.float()) for output in self.run_step(backward=True)]

    def measure_pass(self, backward: bool, loop_seconds: float) -> Metrics:
        step = partial(self.run_step, backward)
        metrics = {"time_ms": 1e3 * time_torch_step(step, loop_seconds)}
        return metrics | measure_torch_memory(step) if backward else metrics


def get_op(workload: Workload, name: str) -> MlxOp | None:
    """The op that provider `name` calls, or None if it has none."""
    match name.partition("_")[0]:
        case "stock":
            return workload.stock
        case "layer":
            return workload.layer() if workload.layer else None
        case interface:
            return partial(workload.call, nhwc.functional if interface == "nhwc" else functional)


class MlxProvider:
    """`name` is `function`, `layer`, `nhwc`, `stock` or `reference` (`function` without kernels).

    Memory is channels last, unless `_contiguous` follows. `_compiled` applies `mx.compile`.
    """

    def __init__(self, inputs: Inputs, dtype: str, name: str, op: MlxOp) -> None:
        workload, (interface, *flags) = inputs.workload, name.split("_")
        is_nhwc, count = interface in ("nhwc", "stock"), len(workload.inputs)

        def convert(index: int, array: mx.array) -> mx.array:
            array = array.astype(getattr(mx, dtype)) if array.dtype == mx.float32 else array
            if not inputs.is_image[index]:
                return array
            # Weights keep the memory order that a layer gives them.
            is_weight = index == workload.weight_index
            if is_weight and is_nhwc and workload.stock_weight:
                array = workload.stock_weight(array)
            array = mx.moveaxis(array, 1, -1)
            if is_nhwc if is_weight else "contiguous" not in flags:
                array = mx.contiguous(array)
            return array if is_nhwc else mx.moveaxis(array, -1, 1)

        def run_forward(*arrays: mx.array) -> list[mx.array]:
            return [op(*arrays[:-1])]

        def run_training(*arrays: mx.array) -> list[mx.array]:
            primals, constants = [*arrays[:count]], arrays[count:-1]
            outputs, gradients = mx.vjp(lambda *xs: op(*xs, *constants), primals, [arrays[-1]])
            return [*outputs, *gradients]

        state = mx.random.state if workload.family == "dropout" else None
        steps = run_forward, run_training
        self._steps = [mx.compile(f, state, state) if "compiled" in flags else f for f in steps]
        self.arrays = list(itertools.starmap(convert, enumerate(inputs.arrays)))
        self._is_nhwc = [is_nhwc and inputs.is_image[index] for index in (-1, *range(count))]
        has_kernels = interface != "reference" and mx.default_device().type == mx.gpu
        self._use_kernels = partial(use_kernels, "require" if has_kernels else "off")
        mx.eval(self.arrays)

    def compute_outputs(self) -> list[mx.array]:
        """The output and each gradient, channels first, in float32."""
        with self._use_kernels():
            outputs = [output.astype(mx.float32) for output in self._steps[True](*self.arrays)]
        mx.eval(outputs)
        pairs = zip(outputs, self._is_nhwc, strict=True)
        return [mx.moveaxis(output, -1, 1) if is_nhwc else output for output, is_nhwc in pairs]

    def measure_pass(self, backward: bool, loop_seconds: float) -> Metrics:
        step = partial(self._steps[backward], *self.arrays)
        with self._use_kernels():
            metrics = {"time_ms": 1e3 * timing.time_queued_steps(step, loop_seconds)}
            return (
                metrics | {"memory_mb": timing.measure_peak_bytes(step) / 1e6}
                if backward
                else metrics
            )
