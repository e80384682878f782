"""Checks single ops against PyTorch, then measures their time, memory or Python overhead."""

import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Iterable, Iterator
from functools import cache, partial

import mlx.core as mx
import torch

from bench import providers
from bench.providers import Inputs, MlxProvider, TorchProvider, get_op
from bench.results import FORWARD, PASSES, Metrics, Result
from bench.workloads.base import Workload
from bench.workloads.random_shapes import sample_workload
from mlx_modops._cli import timing

# The relative L2 error against PyTorch's float32 result, rounded to the dtype. float32 allows TF32.
TOLERANCES = {"float32": 2e-3, "float16": 2e-3, "bfloat16": 1e-2}
OVERHEAD_CALLS, OVERHEAD_LOOPS = 100, 9
IMPORTS = ("import mlx_modops", "from mlx_modops import *")


def measure_op(workload: Workload) -> Iterator[Result]:
    baseline = "reference" if workload.stock is None else "stock"
    names = "function", "function_compiled", "function_contiguous", baseline
    inputs = Inputs(workload)
    for result in measure_providers(inputs, names, timing.LOOP_SECONDS, check_stock=True):
        if result.provider == "function" and workload.access_counts:
            byte_count = _count_bytes(inputs, backward=result.pass_name != FORWARD)
            minimum_ms = 1e3 * byte_count / measure_bandwidth()
            result.metrics["bandwidth_fraction"] = minimum_ms / result.metrics["time_ms"]
        yield result


def measure_providers(
    inputs: Inputs, names: Iterable[str], loop_seconds: float, *, check_stock: bool
) -> Iterator[Result]:
    """Both passes on PyTorch, and on each MLX provider in `names` that has the op."""
    workload = inputs.workload
    expected = TorchProvider(inputs, "float32", channels_last=False).compute_outputs()

    def measure_passes(provider: MlxProvider | TorchProvider) -> list[Metrics]:
        return [provider.measure_pass(backward, loop_seconds) for backward in (False, True)]

    measured = {}
    for name in names:
        if (op := get_op(workload, name)) is None:
            continue
        provider = MlxProvider(inputs, workload.dtype, name, op)
        if not name.startswith("stock"):
            # MLX's layout permutes a transposed convolution's weight, and so its gradient.
            count = 2 if name.startswith("nhwc") and workload.stock_weight else None
            check_outputs(workload, name, provider.compute_outputs()[:count], expected)
        elif check_stock:
            # Stock pooling splits a gradient among ties, so only outputs are compared.
            # Stock norms accumulate in the input's dtype, so they are checked in float32.
            dtype = "float32" if workload.family == "norms" else workload.dtype
            output = MlxProvider(inputs, dtype, name, op).compute_outputs()[0]
            check_outputs(workload, name, [output], expected)
        measured[name] = measure_passes(provider)
        del provider
        mx.clear_cache()
    try:
        formats = [
            measure_passes(TorchProvider(inputs, workload.dtype, channels_last))
            for channels_last in (False, True)[: 1 + any(inputs.is_image)]
        ]
    except RuntimeError as error:
        if "not implemented for" not in str(error):  # PyTorch lacks the op in this dtype
            raise
    else:
        pairs = zip(formats[0], formats[-1], strict=True)
        measured["pytorch"] = [{key: min(a[key], b[key]) for key in a} for a, b in pairs]
        measured["pytorch_contiguous"] = formats[0]
    for name, passes in measured.items():
        for pass_name, metrics in zip(PASSES, passes, strict=True):
            yield Result(workload.family, workload.name, workload.dtype, name, pass_name, metrics)


def check_outputs(
    workload: Workload, name: str, outputs: list[mx.array], expected: list[mx.array]
) -> None:
    for actual, exact in zip(outputs, expected, strict=False):
        # The gradient of a mean over many rows mostly underflows in float16.
        rounded = exact.astype(getattr(mx, workload.dtype)).astype(mx.float32)
        error = float(mx.linalg.norm(actual - rounded) / mx.linalg.norm(rounded))
        if not error <= TOLERANCES[workload.dtype]:
            raise RuntimeError(f"{workload.name}: {name} has a relative error of {error:.1e}")


def _count_bytes(inputs: Inputs, backward: bool) -> int:
    """The minimum memory traffic of a pass."""
    itemsize = getattr(mx, inputs.workload.dtype).size
    sizes = [x.numel() * (itemsize if x.is_floating_point() else 4) for x in inputs.tensors]
    counts = (*inputs.workload.access_counts, 2) if backward else [1] * len(sizes)
    return sum(count * size for count, size in zip(counts, sizes, strict=True))


@cache
def measure_bandwidth() -> float:
    """Bytes per second, from negating an array that is far larger than any cache."""
    values = torch.randn(2**26, device=providers.get_torch_device())
    return 2 * values.nbytes / providers.time_torch_step(values.neg, timing.LOOP_SECONDS)


def measure_overhead(op_name: str) -> Iterator[Result]:
    """The time that one call takes to build its graph. Nothing is evaluated."""
    inputs = Inputs(sample_workload(op_name, "float32", 0, 2**12))
    for name in ("function", "layer", "nhwc", "stock"):
        if (op := get_op(inputs.workload, name)) is not None:
            call = partial(op, *MlxProvider(inputs, "float32", name, op).arrays[:-1])
            call()  # caches the plan, and runs any kernel self-test
            seconds = min(timeit.repeat(call, number=OVERHEAD_CALLS, repeat=OVERHEAD_LOOPS))
            metrics = {"time_ms": 1e3 * seconds / OVERHEAD_CALLS}
            yield Result(op_name, "tiny input", "float32", name, "graph construction", metrics)


def measure_import(statement: str) -> Iterator[Result]:
    """In a new process, after MLX and NumPy, with bytecode cached as in an installed package."""
    timer = f"timeit.timeit(lambda: exec({statement!r}, {{}}), 'gc.enable()', number=1)"
    command = [sys.executable, "-c", f"import timeit, mlx.nn, numpy; print({timer})"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    runs = (float(subprocess.check_output(command, env=environment)) for _ in range(OVERHEAD_LOOPS))
    yield Result("import", statement, "", "", "import", {"time_ms": 1e3 * statistics.median(runs)})
