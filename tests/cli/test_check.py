"""`python -m mlx_modops check`."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_modops
from mlx_modops import functional
from mlx_modops._cli import comparison, correctness, speed
from mlx_modops._cli.calls import RESULT, bind_call, draw_kernel_calls
from mlx_modops._cli.command import main
from mlx_modops._cli.discovery import FAMILIES, RECORDS
from mlx_modops._gpu import dialects
from mlx_modops._ops._shared.records import BenchSizes, Workload
from mlx_modops._ops._shared.resample import reference as resample_reference
from tests import oracle
from tests.registry.oracles import get_oracle
from tests.stub_kernels import install_stub_dialect, skip_self_tests

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "mlx_modops"
ON_THE_CPU_WITHOUT_TORCH = """
import runpy, sys
import mlx.core as mx
sys.modules.update(torch=None, torchvision=None, tqdm=None)
import mlx_modops
assert not [name for name in sys.modules if name.endswith((".samples", "_shared.records"))]
mx.set_default_device(mx.cpu)
runpy.run_module("mlx_modops", run_name="__main__")
"""


def parse_rows(markdown):
    """The cells of every table's rows, by the first one."""
    lines = [line.strip("|").split("|") for line in markdown.splitlines() if line.startswith("|")]
    return {first.strip(): [cell.strip() for cell in cells] for first, *cells in lines}


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs the command on some families, for its exit status and its output."""

    def run(families, *options):
        monkeypatch.setattr(correctness, "FAMILIES", {name: FAMILIES[name] for name in families})
        return main(["check", *options]), capsys.readouterr().out

    return run


@pytest.fixture
def on_cpu():
    with mx.stream(mx.cpu), mlx_modops.use_kernels("auto"):
        yield


def replace_build(monkeypatch, build):
    replaced = dialects.get_dialect()._replace(build=build)
    monkeypatch.setattr(dialects, "get_dialect", lambda: replaced)


def corrupt_kernels(monkeypatch, should_corrupt):
    """Adds 1 to each output whose size `should_corrupt` accepts."""
    original = dialects.get_dialect().build

    def build(**definition):
        kernel = original(**definition)
        return lambda **options: [each + should_corrupt(each.size) for each in kernel(**options)]

    replace_build(monkeypatch, build)


def use_workload(monkeypatch, name, workload):
    record = replace(RECORDS[name], workloads=lambda sizes: [workload])
    monkeypatch.setattr(speed, "RECORDS", {name: record})


def run_oracle(call, case):
    """PyTorch's equivalent of `Call.run_vjp`."""
    inputs, options = (
        {key: oracle.to_torch(value) for key, value in arguments.items()}
        for arguments in (call.inputs, call.options)
    )
    leaves = [each.requires_grad_() for each in inputs.values()]
    key = RECORDS[call.name].list_argument
    outputs = get_oracle(call.name)(**{key: leaves} if key else inputs | options)
    result, *indices = oracle.as_tuple(outputs)
    cotangent = torch.tensor(case.cotangent or [1] * result.numel()).float().view(result.shape)
    gradients = dict(zip(inputs, torch.autograd.grad(result, leaves, cotangent), strict=True))
    return options | gradients | dict(zip([RESULT, "indices"], [result, *indices], strict=False))


def test_check_passes_on_the_cpu_without_pytorch():
    result = subprocess.run(
        [sys.executable, "-c", ON_THE_CPU_WITHOUT_TORCH, "check"],
        cwd=ROOT,
        env=os.environ | {"MLX_MODOPS_KERNELS": "auto"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    facts = dict(re.findall(r"^- (.+?): (.+)", result.stdout, re.MULTILINE))
    assert {"Device", "OS", "Python", "mlx-modops"} < set(facts)
    assert (facts["Backend"], facts["MLX"]) == ("cpu", mx.__version__)
    assert facts["Kernels"].startswith("not checked")
    assert [*parse_rows(result.stdout)][2:] == [*FAMILIES]
    for family, records in FAMILIES.items():
        golden, single, *halves = parse_rows(result.stdout)[family]
        assert (golden, single) == (f"{sum(len(r.golden_cases) for r in records)} ok", "reference")
        assert 0 < float(halves[0]) < float(halves[1])
    assert result.stdout.endswith("All checks passed.\n")


@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if record.golden_cases])
def test_golden_cases_match_pytorch(name):
    for case in RECORDS[name].golden_cases:
        call = bind_call(RECORDS[name], case.arguments, case.dtype)
        if np.isnan(case.expected[RESULT]).all():  # our result for an id that PyTorch rejects
            with pytest.raises(IndexError):
                run_oracle(call, case)
            continue
        expected = run_oracle(call, case)
        for key, values in case.expected.items():
            oracle.assert_close(np.array(values), expected[key].flatten(), what=key)


def test_check_calls_every_public_function():
    names = {name for name, record in RECORDS.items() if record.golden_cases}
    for dtype in comparison.TOLERANCES:
        names |= {call.name for call in draw_kernel_calls(RECORDS.values(), dtype)}
    assert names == set(functional.__all__)


@pytest.mark.parametrize("dtype", comparison.TOLERANCES, ids=str)
@pytest.mark.parametrize("dialect", [dialects.METAL, dialects.CUDA], ids=lambda each: each.name)
def test_the_samples_launch_every_kernel(dialect, dtype, kernel_path, monkeypatch):
    """Nothing is built or evaluated, and self-tests, which would launch more, are skipped."""
    launched = set()

    def record_launch(definition, inputs, output_dtypes):
        launched.update(definition["name"].removeprefix("modops_").split("__"))

    install_stub_dialect(monkeypatch, dialect, on_launch=record_launch)
    with skip_self_tests(monkeypatch):
        for call in draw_kernel_calls(RECORDS.values(), dtype):
            call.run_vjp(mx.zeros(call.infer_shape(), dtype))
    texts = {file.stem: file.read_text() for file in PACKAGE.rglob("*.h")}
    runs = {name for name, text in texts.items() if re.search(r"^\w.* run\(", text, re.MULTILINE)}
    assert len(runs) > 30
    assert launched == runs | {name for name in texts if name.endswith("_sample_taps")}


def test_check_passes_on_kernels(check, kernel_path):
    status, output = check(["dropout", "resizing"])
    assert status == 0, output
    assert "- Kernels: required" in output
    golden, *errors = parse_rows(output)["dropout"]
    assert golden == "2 ok"
    assert all(float(error) < 0.01 for error in errors)


def test_a_kernel_that_is_wrong_in_its_self_test_fails_check(check, kernel_path, monkeypatch):
    corrupt_kernels(monkeypatch, lambda size: True)
    status, output = check(["resizing"])
    assert (status, parse_rows(output)["resizing"]) == (1, ["FELL BACK"] * 4)
    assert "wrong results in its self-test" in output


def test_a_kernel_that_is_wrong_only_on_larger_inputs_fails_check(check, kernel_path, monkeypatch):
    corrupt_kernels(monkeypatch, lambda size: size > 10_000)
    status, output = check(["resizing"])
    assert (status, parse_rows(output)["resizing"]) == (1, ["2 ok", *["MISMATCH"] * 3])
    assert output.endswith("Some checks failed.\n")


def test_with_kernels_off_it_says_so_and_builds_none(check, kernel_path, monkeypatch):
    replace_build(monkeypatch, lambda **definition: 1 / 0)
    with mlx_modops.use_kernels("off"):
        status, output = check(["resizing"])
    assert status == 0, output
    assert "- Kernels: not checked, as MLX_MODOPS_KERNELS is off" in output


def test_a_cpu_fails_check_if_kernels_are_required(check, on_cpu):
    with mlx_modops.use_kernels("require"):
        status, output = check(["resizing"])
    assert (status, parse_rows(output)["resizing"]) == (1, ["FELL BACK"] * 4)


def test_a_kernel_that_does_not_build_fails_check(check, kernel_path, monkeypatch):
    """Even in the default mode, where the op itself would only warn."""

    def build(**definition):
        raise RuntimeError("error: no matching function" + "\nnote: candidate" * 99)

    replace_build(monkeypatch, build)
    with mlx_modops.use_kernels("auto"):
        status, output = check(["resizing", "losses"])
    assert status == 1
    assert parse_rows(output)["resizing"] == parse_rows(output)["losses"] == ["FELL BACK"] * 4
    assert output.partition("## Failures")[2].count("error: no matching function") == 3
    assert "and 40 more lines" in output


def test_a_wrong_reference_fails_only_its_family(check, on_cpu, monkeypatch):
    def resample_incorrectly(maps, input, original=resample_reference.resample):
        return original(maps, input) * (1.1 if input.dtype == mx.bfloat16 else 1)

    monkeypatch.setattr(resample_reference, "resample", resample_incorrectly)
    monkeypatch.setattr(functional, "linear", lambda input, weight, bias: input @ weight.T)
    monkeypatch.setattr(functional, "nll_loss", lambda **arguments: 1 / 0)
    status, output = check(["resizing", "linear", "losses", "embedding"])
    table = parse_rows(output)
    assert status == 1
    assert [cell == "MISMATCH" for cell in table["resizing"]] == [False, False, False, True]
    golden = [table[name][0] for name in ("linear", "losses", "embedding")]
    assert golden == ["MISMATCH", "ERROR", "3 ok"]
    assert "**MISMATCH**: interpolate of 3x24x19x23, bfloat16" in output
    assert "bias gradient: error 1.0e+00, over 1.2e-04, with 0 for 2 at (0,)" in output
    assert "ZeroDivisionError" in output


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1, np.nan], [1, 2]), ([1, 2], [1, np.nan]), ([1, np.inf], [1, 2]), ([1], [1, 1])],
)
def test_nan_inf_and_shapes_must_match(actual, expected):
    arrays = {"result": mx.array(actual)}, {"result": np.array(expected)}
    with pytest.raises(comparison.MismatchError):
        comparison.check_error(bind_call(RECORDS["relu"], {}, mx.float32), *arrays, limit=1)


def test_bench_prints_a_row_for_each_family(check, on_cpu, monkeypatch):
    monkeypatch.setattr(speed, "LOOP_SECONDS", 0)
    sizes = BenchSizes(batch=4, side=4, sequences=1, length=8)
    monkeypatch.setattr(speed, "CPU_SIZES", sizes)
    status, output = check([], "--bench")
    assert status == 0, output
    table = [*parse_rows(output.partition("## Speed")[2]).items()][2:]
    names = {label.split()[0] for label, _ in table}
    assert all(names & {record.name for record in records} for records in FAMILIES.values())
    workloads = [w for r in RECORDS.values() if r.workloads for w in r.workloads(sizes)]
    for workload, (_, cells) in zip(workloads, table, strict=True):
        pattern = "none,N,,N,,N" if workload.stock is None else r"stock MLX,(N / N,Nx,){2}N / N"
        assert re.fullmatch(pattern.replace("N", r"[\d.]+"), ",".join(cells))


def test_bench_times_kernels_beside_the_reference(check, kernel_path, monkeypatch):
    use_workload(monkeypatch, "gelu", Workload(dict(input=mx.ones(64))))
    monkeypatch.setattr(speed, "LOOP_SECONDS", 0)
    status, output = check([], "--bench")
    baseline, forward, *_ = parse_rows(output)["gelu of 64"]
    assert (status, baseline, forward.count(" / ")) == (0, "our composed", 1)


def test_bench_times_nothing_that_disagrees(check, on_cpu, monkeypatch):
    use_workload(monkeypatch, "relu", Workload(dict(input=[-1, 1]), stock=mx.abs))
    status, output = check([], "--bench")
    assert (status, parse_rows(output)["relu of 2"]) == (
        1,
        ["stock MLX", "MISMATCH", "", "", "", ""],
    )


def test_a_terminal_gets_a_progress_bar(on_cpu, monkeypatch, capsys):
    monkeypatch.setattr(correctness, "FAMILIES", {k: FAMILIES[k] for k in ("linear", "embedding")})
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["check"])
    output, bar = capsys.readouterr()
    assert "[############............] 1/2 embedding" in bar
    assert bar.endswith("\r\x1b[K")
    assert "\r" not in output


def test_an_interrupt_keeps_the_rows_and_failures_so_far(check, on_cpu, monkeypatch):
    def interrupt(**arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(functional, "linear", lambda **arguments: 1 / 0)
    monkeypatch.setattr(functional, "embedding", interrupt)
    status, output = check(["linear", "embedding"])
    assert (status, parse_rows(output)["linear"]) == (130, ["ERROR"] * 4)
    assert "ZeroDivisionError" in output
    assert output.endswith("Interrupted before the end.\n")


def test_without_a_command_it_prints_help(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "Check every op family" in capsys.readouterr().err
