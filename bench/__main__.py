"""Benchmarks mlx_modops against PyTorch and stock MLX on this machine's default device."""

import argparse
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import mlx.core as mx
import torch
from tqdm import tqdm

from bench import metal_counts, ops, report, soak, sweep, training
from bench.networks import NETWORKS
from bench.results import ROOT, Result, get_environment, get_result_path, save_results
from bench.workloads.model_shapes import WORKLOADS
from bench.workloads.random_shapes import SAMPLERS
from mlx_modops._core.kernel_mode import allows_tf32

COMMANDS = {
    "ops": "time and memory of single ops, on layers of real models",
    "sweep": "every op through every interface, on random shapes",
    "networks": "time and memory of a training step",
    "overhead": "Python time of a tiny call, and of the import",
    "soak": "memory over a long run with changing shapes",
    "metal-counts": "counted multiply-adds and scratch memory of convolutions on Metal",
    "report": "regenerate the tables and chart of docs/performance.md",
}
SUMMARY_PROVIDERS = {"ops": "function", "networks": "accelerate"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {name: subparsers.add_parser(name, help=text) for name, text in COMMANDS.items()}
    for name, command in commands.items():
        if name not in ("soak", "report"):
            command.add_argument("filters", nargs="*", help="substrings that select workloads")
        if name not in ("metal-counts", "report"):
            command.add_argument("--save", action="store_true", help="update the result files")
        if name != "metal-counts":
            command.add_argument("--results-directory", type=Path, default=ROOT / "bench/results")
    size = sweep.ELEMENT_COUNTS[mx.default_device().type.name]
    commands["sweep"].add_argument("--elements", type=int, default=size, help="size at batch 32")
    commands["sweep"].add_argument("--seed", type=int, default=0, help="seed of the shapes")
    commands["soak"].add_argument("--steps", type=int, default=10_000)
    commands["report"].add_argument("--docs-directory", type=Path, default=ROOT / "docs")
    parser.set_defaults(filters=[], save=False)
    return parser


def list_jobs(options: argparse.Namespace) -> list[tuple[str, Callable[[], Iterable[Result]]]]:
    """The name of each workload of the subcommand, and the function that measures it."""
    match options.command:
        case "ops":
            return [(f"{w.family} {w.name}", partial(ops.measure_op, w)) for w in WORKLOADS]
        case "sweep":
            measure = partial(sweep.measure_sweep, options.seed, options.elements)
            return [(op, partial(measure, op)) for op in SAMPLERS]
        case "networks":
            return [(each.name, partial(training.measure_network, each)) for each in NETWORKS]
        case "overhead":
            calls = [(op, partial(ops.measure_overhead, op)) for op in SAMPLERS]
            return [*calls, *((each, partial(ops.measure_import, each)) for each in ops.IMPORTS)]
        case "soak":
            return [("soak", partial(soak.measure_soak, options.steps))]
        case _:
            return [(w.name, partial(metal_counts.count_costs, w)) for w in WORKLOADS if w.geometry]


def main(arguments: Sequence[str] | None = None) -> None:
    options = (parser := build_parser()).parse_args(arguments)
    command = options.command
    if command == "report":
        return report.write_report(options.results_directory, options.docs_directory)
    if command == "soak" and options.steps < soak.SAMPLE_COUNT:
        parser.error(f"--steps must be at least {soak.SAMPLE_COUNT}, got {options.steps}")
    filters = options.filters or [""]
    jobs = [job for name, job in list_jobs(options) if any(text in name for text in filters)]
    if not jobs:
        parser.error(f"no workload name contains {' or '.join(options.filters)}")
    environment = get_environment()
    if command == "sweep":
        environment = get_environment(f"seed={options.seed}", f"elements={options.elements}")
        # On CUDA, MLX raises once a process has seen more shapes than twice its caches hold.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
    torch.backends.cuda.matmul.allow_tf32 = allows_tf32()

    results = [result for job in tqdm(jobs, disable=None) for result in job()]
    files = {command: results}
    if command == "sweep":
        has_kernels = mx.default_device().type == mx.gpu
        files["sweep_summary"] = results = [*sweep.summarize_sweep(results, has_kernels)]
    if options.save and command == "sweep" and options.filters:
        del files["sweep_summary"]  # its "all ops" rows would cover only some ops
    if options.save:
        for name, rows in files.items():
            path = get_result_path(options.results_directory, environment.device, name)
            save_results(path, [row._replace(environment=environment) for row in rows])
    if command != "metal-counts":
        print(environment, end="\n\n")
    print(report.format_results(results))
    if command in SUMMARY_PROVIDERS:
        print(f"\n{report.format_summary(results, SUMMARY_PROVIDERS[command])}")


if __name__ == "__main__":
    main()
