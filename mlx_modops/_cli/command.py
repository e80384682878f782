"""The command line."""

import argparse
import os
import signal
from collections.abc import Sequence
from contextlib import nullcontext

from mlx_modops._cli.correctness import check_families
from mlx_modops._cli.machine import describe_machine
from mlx_modops._cli.report import Report
from mlx_modops._cli.speed import time_workloads
from mlx_modops._core.kernel_mode import use_kernels
from mlx_modops._gpu.self_test import expects_kernels

_SUMMARY = "Check every op family on this machine's device, and print a Markdown report."
_EPILOG = (
    "The exit status is 1 after a mismatch, an error, or a kernel that fell back. "
    "With MLX_MODOPS_KERNELS=off, it checks the plain MLX ops that stand in for the kernels."
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = _build_parser()
    options = parser.parse_args(arguments)
    if options.command is None:
        parser.exit(2, parser.format_help())
    # On CUDA, MLX raises once a process has run more distinct graphs than twice its cache holds.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")

    report = Report()
    try:
        report.write("# mlx-modops check\n")
        report.write("\n".join(f"- {name}: {value}" for name, value in describe_machine().items()))
        with use_kernels("require") if expects_kernels() else nullcontext():
            check_families(report)
            if options.bench:
                time_workloads(report)
    except KeyboardInterrupt:
        report.finish("Interrupted before the end.")
        return 128 + signal.SIGINT
    report.finish("Some checks failed." if report.failures else "All checks passed.")
    return 1 if report.failures else 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m mlx_modops")
    commands = parser.add_subparsers(dest="command", title="commands")
    check = commands.add_parser("check", help=_SUMMARY, description=_SUMMARY, epilog=_EPILOG)
    check.add_argument("--bench", action="store_true", help="add speed and memory beside stock MLX")
    return parser
