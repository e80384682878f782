"""The result schema of every benchmark, and its CSV files."""

import csv
import os
import re
import tomllib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

ROOT = Path(__file__).parent.parent
PASSES = FORWARD, TRAINING = "forward", "forward and backward"
KEY_COLUMNS = ("family", "workload", "dtype", "provider", "pass")

type Metrics = dict[str, float]


class Environment(NamedTuple):
    """The device, versions, and `MLX_*` variables and seed of a run. Empty means unknown."""

    device: str = ""
    mlx_modops: str = ""
    mlx: str = ""
    torch: str = ""
    torchvision: str = ""
    settings: str = ""


class Result(NamedTuple):
    """One workload, provider and pass. Each metric, such as `time_ms`, is a column of the file."""

    family: str
    workload: str
    dtype: str
    provider: str
    pass_name: str
    metrics: Metrics
    environment: Environment = Environment()


def get_environment(*settings: str) -> Environment:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    variables = sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith("MLX_"))
    versions = map(version, ("mlx", "torch", "torchvision"))
    device = str(mx.device_info()["device_name"])
    all_settings = " ".join([*settings, *variables])
    return Environment._make([device, project["version"], *versions, all_settings])


def get_result_path(directory: Path, device: str, benchmark: str) -> Path:
    return directory / "-".join(re.findall(r"\w+", device.lower())) / f"{benchmark}.csv"


def read_results(path: Path) -> list[Result]:
    results = []
    for row in csv.DictReader(path.read_text().splitlines()):
        key = [row.pop(column) for column in KEY_COLUMNS]
        environment = Environment(*map(row.pop, Environment._fields))
        metrics = {name: float(value) for name, value in row.items() if value}
        results.append(Result._make([*key, metrics, environment]))
    return results


def save_results(path: Path, results: Sequence[Result]) -> None:
    """Replaces the file's rows that have the same key and settings, and keeps the others."""
    saved = read_results(path) if path.exists() else []
    merged = {(*each[:5], each.environment.settings): each for each in (*saved, *results)}.values()
    names = dict.fromkeys(name for each in merged for name in each.metrics)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*KEY_COLUMNS, *names, *Environment._fields])
        for each in merged:
            values = (f"{each.metrics[n]:.8g}" if n in each.metrics else "" for n in names)
            writer.writerow([*each[:5], *values, *each.environment])
