"""Prints Markdown a row at a time, so that a crash leaves the rows before it."""

import shutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._cli.comparison import MismatchError
from mlx_modops._gpu.self_test import FallbackError

_BAR_WIDTH = 24
# Per failure, as a compiler's output can be long.
_MAX_CAUSE_LINES = 60


class Failure(NamedTuple):
    verdict: str
    cause: str


def get_dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


class Report:
    """Tables on stdout, a progress bar on a terminal's stderr, and at the end what failed."""

    def __init__(self) -> None:
        self.failures: dict[Failure, list[str]] = {}
        self._widths: list[int] = []

    def write(self, text: str) -> None:
        _show_status("")
        print(text, flush=True)

    def begin_table(self, title: str, caption: str, widths: Mapping[str, int]) -> None:
        self._widths = [*widths.values()]
        self.write(f"\n## {title}\n\n{caption}\n")
        self.write_row(*widths)
        self.write_row(*("-" * width for width in self._widths))

    def write_row(self, *cells: str) -> None:
        """Omitted cells are empty."""
        cells += ("",) * (len(self._widths) - len(cells))
        self.write(f"| {' | '.join(map(str.ljust, cells, self._widths))} |")

    def write_measured_row(
        self, labels: Sequence[str], measure: Callable[[], Sequence[str]]
    ) -> None:
        """`labels`, then the cells that `measure` returns or its verdict."""
        cells = self.run_check(labels[0], measure)
        self.write_row(*labels, *([cells.verdict] if isinstance(cells, Failure) else cells))

    def track_progress(self, names: Sequence[str]) -> Iterator[str]:
        for index, name in enumerate(names):
            bar = "#" * (_BAR_WIDTH * index // len(names))
            _show_status(f"[{bar:.<{_BAR_WIDTH}}] {index}/{len(names)} {name}")
            yield name

    def run_check[T](self, label: str, check: Callable[[], T]) -> T | Failure:
        """The result of `check`, or else its failure, which is recorded for `finish`."""
        try:
            return check()
        except Exception as error:
            failure = _classify_error(error)
            self.failures.setdefault(failure, []).append(label)
            return failure

    def finish(self, conclusion: str) -> None:
        if self.failures:
            self.write("\n## Failures")
        for (verdict, cause), labels in self.failures.items():
            lines = cause.strip().splitlines()
            if len(lines) > _MAX_CAUSE_LINES:
                lines[_MAX_CAUSE_LINES:] = [f"... and {len(lines) - _MAX_CAUSE_LINES} more lines"]
            self.write("\n".join([f"\n**{verdict}**: {'; '.join(labels)}\n", "```", *lines, "```"]))
        self.write(f"\n{conclusion}")


def _classify_error(error: Exception) -> Failure:
    if isinstance(error, MismatchError):
        return Failure("MISMATCH", str(error))
    if isinstance(error, FallbackError):
        return Failure("FELL BACK", str(error))
    return Failure("ERROR", "".join(traceback.format_exception(error, limit=-3)))


def _show_status(text: str) -> None:
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1  # a line that wraps cannot be erased
        print(f"\r\x1b[K{text[:width]}", end="", file=sys.stderr, flush=True)
