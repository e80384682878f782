"""The wheel, the example and the code in the docs."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import hatchling.build
import matplotlib.image
import pytest

import mlx_modops

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    """A directory outside the checkout, with the contents of the wheel."""
    directory = tmp_path_factory.mktemp("installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        wheel = directory / hatchling.build.build_wheel(str(directory))
    zipfile.ZipFile(wheel).extractall(directory)
    return directory


def run_python(directory, *arguments):
    environment = os.environ | {"PYTHONPATH": str(directory), "MLX_MODOPS_KERNELS": "auto"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_the_example_trains_and_saves_its_plot(wheel_directory, tmp_path):
    plot_path = tmp_path / "points.png"
    result = run_python(
        wheel_directory, ROOT / "docs/examples/train_digits.py", "--picture", plot_path
    )
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) >= 97
    assert matplotlib.image.imread(plot_path).std() > 0


def test_the_wheel_contains_every_source(wheel_directory):
    sources = {
        str(file.relative_to(ROOT))
        for file in (ROOT / "mlx_modops").rglob("*")
        if file.suffix in (".py", ".h", ".typed")
    }
    assert {"mlx_modops/py.typed", "mlx_modops/_gpu/include/metal/prelude.h"} <= sources
    assert all((wheel_directory / source).exists() for source in sources)


def test_the_wheel_passes_its_check(wheel_directory):
    result = run_python(wheel_directory, "-m", "mlx_modops", "check")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "All checks passed.")


def test_a_missing_backend_names_the_extra(wheel_directory):
    result = run_python(
        wheel_directory, "-c", "import sys; sys.modules['mlx.core'] = None; import mlx_modops"
    )
    assert "with the extra cpu, cuda12 or cuda13" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_docs_code_runs(page):
    """Each `print(...)  # text` must print that text."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    printed = []
    with mlx_modops.use_kernels("auto"):
        exec(code, {"print": lambda *values: printed.append(" ".join(map(str, values)))})
    assert printed == re.findall(r"print\(.*\)  # (.*)", code) != []
