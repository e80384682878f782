"""The benchmark runner checks results, refuses wrong ones and writes its data."""

import shutil
from dataclasses import replace
from functools import partial

import matplotlib.image
import mlx.core as mx
import pytest
import torch
import torchvision

from bench import __main__ as runner
from bench import adapters, networks, ops, report, sweep, training
from bench.results import (
    FORWARD,
    PASSES,
    ROOT,
    TRAINING,
    Result,
    get_environment,
    read_results,
    save_results,
)
from bench.workloads import resampling
from bench.workloads.random_shapes import SAMPLERS, Sampler, sample_workload
from mlx_modops import functional
from mlx_modops._cli import timing

RESIZE = resampling.build_resize("tiny", (1, 4, 3, 3), "nearest", 2)
UNET = networks.Network(
    "tiny", partial(networks.build_unet, widths=(16,) * 3), (2, 3, 4, 4), 21, True
)


@pytest.fixture(autouse=True)
def _minimize_timing(monkeypatch):
    monkeypatch.setattr(timing, "LOOP_SECONDS", 0)
    monkeypatch.setattr(sweep, "LOOP_SECONDS", 0)
    monkeypatch.setattr(Sampler, "sample_batch", lambda _: 2)
    monkeypatch.setattr(ops, "OVERHEAD_LOOPS", 1)
    monkeypatch.setattr(ops, "OVERHEAD_CALLS", 1)
    monkeypatch.setattr(ops, "measure_bandwidth", lambda: 1e9)
    monkeypatch.setattr(training, "TIMED_STEPS", 1)
    monkeypatch.setattr(mx, "compile", lambda function, *_, **__: function)  # it takes seconds


@pytest.fixture
def run_and_read(tmp_path):
    def run_command(command, *arguments):
        runner.main([command, *arguments, "--save", "--results-directory", str(tmp_path)])
        results = read_results(next(tmp_path.glob(f"*/{command}.csv")))
        assert {each.environment[:5] for each in results} == {get_environment()[:5]}
        return results

    return run_command


def test_ops_saves_each_provider_and_pass(run_and_read, monkeypatch):
    monkeypatch.setattr(
        runner, "WORKLOADS", [RESIZE, resampling.build_unpool("tiny", (1, 2, 3, 3))]
    )
    run_and_read("ops", "unpool")
    results = {(each.workload, each.provider, each.pass_name): each for each in run_and_read("ops")}
    assert len(results) == 2 * 6 * len(PASSES)
    assert ("tiny: 1x2x3x3, unpool 2/2", "reference", FORWARD) in results
    assert (RESIZE.name, "stock", FORWARD) in results
    metrics = results[RESIZE.name, "function", TRAINING].metrics
    assert metrics.keys() == {"time_ms", "memory_mb", "bandwidth_fraction"}
    assert metrics["time_ms"] * metrics["bandwidth_fraction"] == pytest.approx(2 * 4 * 180 / 1e6)


@pytest.mark.parametrize("part", ["output", "gradient", "stock"])
def test_ops_refuses_a_wrong_result(part, run_and_read, monkeypatch, tmp_path):
    def call(library, input):
        output = RESIZE.call(library, input)
        if library is not functional or part == "stock":
            return output
        return 2 * output - (mx.stop_gradient(output) if part == "gradient" else 0)

    wrong = replace(RESIZE, call=call, stock=lambda input: -RESIZE.stock(input))
    monkeypatch.setattr(runner, "WORKLOADS", [wrong])
    provider = "stock" if part == "stock" else "function"
    with pytest.raises(RuntimeError, match=f"{provider} has a relative error"):
        run_and_read("ops")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("op", SAMPLERS)
def test_every_op_passes_the_check(op, monkeypatch):
    monkeypatch.setattr(timing, "time_steps", lambda *_: 1)
    # With a single key, the query gradient is 0 and has no relative error.
    inputs = ops.Inputs(sample_workload(op, "float32", 0, 2**10 if "attention" in op else 2**6))
    results = ops.measure_providers(inputs, ["layer", "nhwc", "stock"], 0, check_stock=True)
    assert {"nhwc", "pytorch"} <= {each.provider for each in results}


def test_sweep_saves_every_interface(run_and_read):
    results = run_and_read("sweep", "relu6", "--elements", "64", "--seed", "1")
    assert len(results) == len(sweep.DTYPES) * 14 * len(PASSES)
    assert results[0].environment.settings.startswith("seed=1 elements=64")


def test_sweep_compares_providers_in_the_same_memory_order():
    times = dict(function=1, stock=4, function_contiguous=2, stock_contiguous=0.5, pytorch=3)
    results = [Result("op", "", "", name, FORWARD, {"time_ms": t}) for name, t in times.items()]
    summary = sweep.summarize_sweep(results, has_kernels=False)
    speedups, counts = (each.metrics for each in summary if each.family == "op")
    expected = dict(speedup_over_stock=1, min_speedup_over_stock=0.25, speedup_over_pytorch=3)
    assert speedups == pytest.approx(expected)
    assert counts == dict(slow_cases=1, cases=2, max_excess_ms=1.5, median_excess_ms=1.5)


def test_networks_saves_each_provider_and_refuses_wrong_losses(run_and_read, monkeypatch):
    monkeypatch.setattr(runner, "NETWORKS", [UNET])
    assert [each.provider for each in run_and_read("networks")] == ["pytorch", *adapters.ADAPTERS]

    wrong = replace(
        adapters.NCHW_OPERATORS, concatenate=lambda x, axis: mx.concatenate(x[::-1], axis)
    )
    monkeypatch.setattr(training, "ADAPTERS", {"wrong": wrong})
    with pytest.raises(RuntimeError, match="tiny: wrong has losses"):
        run_and_read("networks")


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "convnext_tiny"])
def test_a_network_has_torchvisions_parameter_counts(name):
    with torch.device("meta"):
        models = (
            getattr(networks, f"build_{name}")(adapters.PYTORCH),
            torchvision.models.get_model(name),
        )
    actual, expected = (sorted(each.numel() for each in model.parameters()) for model in models)
    assert actual == expected


def test_overhead_saves_each_interface_and_the_import(run_and_read):
    results = run_and_read("overhead", "gelu", "import *")
    assert [each.provider for each in results] == ["function", "layer", "nhwc", "stock", ""]
    assert all(each.metrics["time_ms"] > 0 for each in results)


def test_metal_counts_include_stock_mlxs_inserted_zeros(capsys):
    runner.main(["metal-counts", "BigVGAN"])
    multiply_adds = 8 * 192 * 8192 * 12 / 1e9
    output = capsys.readouterr().out
    assert f"| direct | forward | {multiply_adds:.6g} |" in output
    assert f"| stock | forward | {2 * multiply_adds:.6g} |" in output


@pytest.mark.parametrize("arguments", [["ops", "no such op"], ["soak", "--steps", "4"]])
def test_bad_arguments_are_usage_errors(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        runner.main(arguments)
    assert arguments[-1] in capsys.readouterr().err.splitlines()[-1]


def test_report_reflects_saved_results(tmp_path):
    shutil.copytree(ROOT / "bench/results", tmp_path, dirs_exist_ok=True)
    page = shutil.copy(ROOT / "docs/performance.md", tmp_path / "performance.md")
    metrics = {"function": (2, 5), "pytorch": (3, 10), "stock": (40, 20)}
    results = [
        Result("new", "", "", name, TRAINING, {"time_ms": time_ms, "memory_mb": memory_mb})
        for name, (time_ms, memory_mb) in metrics.items()
    ]
    save_results(report.get_result_path(tmp_path, report.GPU, "ops"), results)
    runner.main(["report", f"--results-directory={tmp_path}", f"--docs-directory={tmp_path}"])
    assert "| new | 1.5x | 20x | 50% | 25% |" in page.read_text()
    assert matplotlib.image.imread(tmp_path / "speed.png").std() > 0
