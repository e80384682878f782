"""The error that every reader raises, to which `load_torch` adds the name of the source."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice

_MAX_LISTED_NAMES = 8


class CheckpointError(Exception):
    """The reason why a source cannot be loaded."""


@contextmanager
def translate_parse_errors() -> Iterator[None]:
    """Reports malformed data, for which zipfile, json, NumPy and pickletools raise many types."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        cause = shorten_text(f"{type(error).__name__}: {error}", 200)
        raise CheckpointError(f"it is cut short, damaged or not a checkpoint ({cause})") from error


def shorten_text(text: str, max_length: int) -> str:
    """Makes text from a file printable on one line, without its middle if it is too long."""
    if len(text) > max_length:
        text = f"{text[: max_length // 2 - 2]}...{text[1 - max_length // 2 :]}"
    return text if text.isprintable() else repr(text)[1:-1]


def format_names(names: Collection[str]) -> str:
    listed = [shorten_text(name, 80) for name in islice(names, _MAX_LISTED_NAMES)]
    omitted_count = len(names) - len(listed)
    return f"{listed} and {omitted_count} more" if omitted_count else str(listed)
