"""Measures the time and peak memory of a step. The benchmarks in bench/ use it too."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

import mlx.core as mx

LOOPS = 5
LOOP_SECONDS = 0.04
# MLX steps that may be queued at once. Each holds its own memory, so the queue is bounded.
QUEUE_LENGTH = 3
# A step this long varies little, so it is timed once.
_LONG_SECONDS = 0.1

# Builds a step's graph, and leaves it unevaluated.
type LazyStep = Callable[[], Sequence[mx.array]]


def time_steps(
    start_step: Callable[[], object], wait: Callable[[], object], loop_seconds: float
) -> float:
    """The median time of a step, over several loops of steps that run back to back.

    It suits any framework. `wait` blocks until the device is idle.
    """

    def time_loop(steps: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            start_step()
        wait()
        return (time.perf_counter() - start) / steps

    time_loop(1)
    if (single_seconds := time_loop(1)) > _LONG_SECONDS:
        return single_seconds
    time_loop(QUEUE_LENGTH + 1)
    steps = max(1, round(loop_seconds / time_loop(3)))
    return statistics.median(time_loop(steps) for _ in range(LOOPS))


def time_queued_steps(step: LazyStep, loop_seconds: float) -> float:
    """`time_steps` of an MLX step, whose graph is built while the steps before it run."""
    queue: deque[Sequence[mx.array]] = deque()

    def start_step() -> None:
        queue.append(step())
        mx.async_eval(queue[-1])
        if len(queue) > QUEUE_LENGTH:
            mx.eval(queue.popleft())

    def wait() -> None:
        queue.clear()
        mx.synchronize()

    _empty_cache()
    return time_steps(start_step, wait, loop_seconds)


def measure_peak_bytes(step: LazyStep) -> int:
    """The most memory that one MLX step takes beyond its inputs."""
    _empty_cache()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.async_eval(step())
    mx.synchronize()
    return max(0, mx.get_peak_memory() - before)  # the peak stays 0 if nothing is allocated


def _empty_cache() -> None:
    """On CUDA, buffers that the host has read return to the cache in slow, migrating memory."""
    mx.synchronize()
    mx.clear_cache()
