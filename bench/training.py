"""Checks a network's losses against PyTorch's, then measures one training step."""

import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import torch

import mlx_modops
from bench.adapters import ADAPTERS, PYTORCH, Adapter
from bench.networks import Network
from bench.providers import convert_to_mlx, get_torch_device, measure_torch_memory
from bench.results import Metrics, Result

TIMED_STEPS = 15
LEARNING_RATE, MOMENTUM = 1e-3, 0.9
# The losses compared, and their tolerance as a fraction of the decrease in PyTorch's loss.
CHECKED_STEPS, TOLERANCE = 4, 0.1

# Runs one training step, and returns its loss.
type Step = Callable[[], float]


def measure_network(network: Network) -> Iterator[Result]:
    measured: dict[str, Metrics] = {}
    expected: list[float] = []
    for name, step in _build_steps(network):
        losses = [step() for _ in range(CHECKED_STEPS)]
        expected = expected or losses
        error = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
        if not error <= TOLERANCE * (expected[0] - expected[-1]):
            raise RuntimeError(f"{network.name}: {name} has losses {losses}, expected {expected}")
        # On CUDA, buffers that the host has touched return to the cache in slow, migrating memory.
        mx.clear_cache()
        seconds = timeit.repeat(step, "gc.enable()", number=1, repeat=TIMED_STEPS)
        metrics = {"time_ms": 1e3 * statistics.median(seconds)}
        metrics |= measure_torch_memory(step) if name == "pytorch" else _measure_mlx_memory(step)
        measured[name] = min(metrics, measured.get(name, metrics), key=lambda m: m["time_ms"])
    shape = "x".join(map(str, network.images))
    for name, metrics in measured.items():
        yield Result(network.name, shape, "float32", name, "training step", metrics)


def _build_steps(network: Network) -> Iterator[tuple[str, Step]]:
    """From the same weights and batch. PyTorch comes first, in each of its memory formats."""
    torch.manual_seed(0)
    weights = network.build(PYTORCH).state_dict()
    images = torch.randn(network.images)
    batch, _, *size = network.images
    labels = torch.randint(network.classes, (batch, *size) if network.is_segmentation else (batch,))
    device = get_torch_device()
    for memory_format in (torch.contiguous_format, torch.channels_last):
        model = network.build(PYTORCH)
        model.load_state_dict(weights)
        model.to(device, memory_format=memory_format)
        inputs = images.to(device, memory_format=memory_format)
        yield "pytorch", _build_torch_step(model, inputs, labels.to(device))
    for name, adapter in ADAPTERS.items():
        model = mlx_modops.load_torch(network.build(adapter), weights)
        if name == "accelerate":
            mlx_modops.accelerate(model)
        inputs = images.movedim(1, -1) if adapter.is_channels_last else images
        yield name, _build_mlx_step(model, adapter, *map(convert_to_mlx, (inputs, labels.int())))


def _build_torch_step(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)

    def run_step() -> float:
        loss = PYTORCH.compute_loss(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return run_step


def _build_mlx_step(model: mlx.nn.Module, adapter: Adapter, *batch: mx.array) -> Step:
    optimizer = mlx.optimizers.SGD(LEARNING_RATE, MOMENTUM)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]
    mx.eval(batch, state)
    compute_gradients = mlx.nn.value_and_grad(model, lambda x, y: adapter.compute_loss(model(x), y))

    @partial(mx.compile, inputs=state, outputs=state)
    def update_model(images: mx.array, labels: mx.array) -> Any:
        loss, gradients = compute_gradients(images, labels)
        optimizer.update(model, gradients)
        return loss

    def run_step() -> float:
        loss = update_model(*batch)
        mx.eval(loss, state)
        return float(loss)

    return run_step


def _measure_mlx_memory(step: Step) -> Metrics:
    """The peak beyond the weights, the optimizer's state and the batch."""
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    step()
    return {"memory_mb": (mx.get_peak_memory() - before) / 1e6}
