"""Formats the problems of a load to fit on one screen."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from mlx_modops._interop.checkpoints.errors import shorten_text

MAX_LINE_COUNT = 18
_MIN_GROUP_SIZE = 4  # a smaller group is listed in full while the lines suffice
_MAX_ALTERNATIVE_COUNT = 4
_MAX_PATTERN_DEPTH = 8
_MAX_PATTERN_LENGTH = 110


class Problem(NamedTuple):
    kind: str
    name: str
    detail: str = ""


type _Group = list[Problem]


def format_problems(problems: Sequence[Problem]) -> list[str]:
    """At most `MAX_LINE_COUNT` lines of `kind: names`, in the order of their first problems."""
    positions = {problem: index for index, problem in enumerate(problems)}
    kinds = _group_by(problems, lambda problem: problem.kind)
    groups: list[_Group] = []
    # The kinds with the fewest problems leave their unused lines to the others.
    for index, kind in enumerate(sorted(kinds, key=len)):
        line_count = (MAX_LINE_COUNT - len(groups)) // (len(kinds) - index)
        groups += _fit_groups(kind, line_count)
    return [_format_group(group) for group in sorted(groups, key=lambda each: positions[each[0]])]


def _group_by(problems: Sequence[Problem], get_key: Callable[[Problem], Hashable]) -> list[_Group]:
    groups = defaultdict(list)
    for problem in problems:
        groups[get_key(problem)].append(problem)
    return list(groups.values())


def _fit_groups(problems: _Group, line_count: int) -> list[_Group]:
    for groups in _iterate_groupings(problems):
        if len(groups) <= line_count:
            return groups
    remainder = [problem for group in groups[line_count - 1 :] for problem in group]
    return [*groups[: line_count - 1], remainder]


def _iterate_groupings(problems: _Group) -> Iterator[list[_Group]]:
    """From the finest to the coarsest."""
    groups = _group_by(problems, lambda each: (_mask_indices(each.name), each.detail))
    yield [
        part
        for group in groups
        for part in ([group] if len(group) >= _MIN_GROUP_SIZE else [[each] for each in group])
    ]
    yield groups
    for suffix_length in (1, 2):
        yield _group_by(problems, partial(_get_prefix, _MAX_PATTERN_DEPTH, suffix_length))
    for depth in range(_MAX_PATTERN_DEPTH, 0, -1):
        yield _group_by(problems, partial(_get_prefix, depth, 1))


def _mask_indices(name: str) -> tuple[str, ...]:
    return tuple("*" if part.isdecimal() else part for part in name.split("."))


def _get_prefix(depth: int, suffix_length: int, problem: Problem) -> tuple[str, ...]:
    parts = _mask_indices(problem.name)
    return parts[: min(depth, max(len(parts) - suffix_length, 1))]


def _format_group(group: _Group) -> str:
    kind, name, detail = group[0]
    if len(group) == 1:
        return f"{kind}: {shorten_text(name, _MAX_PATTERN_LENGTH)} {detail}".rstrip()
    if any(problem.detail != detail for problem in group):
        detail = f"where the first {detail}"
    pattern = _format_pattern([problem.name.split(".") for problem in group])
    line = f"{kind}: {shorten_text(pattern, _MAX_PATTERN_LENGTH)} ({len(group)} keys) {detail}"
    return line.rstrip()


def _format_pattern(names: list[list[str]]) -> str:
    """Each component is a literal, `{first..last}`, `{a,b}` or `*`."""
    parts = [_format_alternatives(column) for column in zip(*names, strict=False)]
    if any(len(name) != len(parts) for name in names):
        parts[-1] = "*"
    return re.sub(r"(?<![^.])\*(\.\*)+$", "*", ".".join(parts))


def _format_alternatives(column: tuple[str, ...]) -> str:
    values = list(dict.fromkeys(column))
    if len(values) == 1:
        return values[0]
    if all(value.isdecimal() and len(value) < 10 for value in values):
        indices = sorted(map(int, values))
        if len(indices) > 2 and indices[-1] - indices[0] == len(indices) - 1:
            return f"{{{indices[0]}..{indices[-1]}}}"
    return f"{{{','.join(values)}}}" if len(values) <= _MAX_ALTERNATIVE_COUNT else "*"
