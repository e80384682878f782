"""The two kernel dialects, Metal and CUDA, and the generation of a kernel from shared source."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import mlx.core as mx

# Importing pathlib would add 10% to the library's import time.
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
_PROLOGUE = """
if (!modops::has_work(sizes, group_id, local_id)) return;
modops::ThreadContext context = {
  int(group_id * modops::THREADS + local_id), int(group_id), int(local_id), scratch};
"""


class Signature(NamedTuple):
    """A kernel variant: `name`.h, whose `run` takes a ThreadContext, Sizes, inputs and outputs.

    Attributes:
        name: The source file's stem. `a__b` is the concatenation of a.h and b.h.
        strided_ranks: Inputs that are read in place as a StridedArray, each with its rank, at most
            3. If there are any, MLX copies no input, so the other inputs must be row-major.
    """

    name: str
    declarations: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    strided_ranks: tuple[tuple[str, int], ...]


class Dialect(NamedTuple):
    """A kernel language.

    Attributes:
        name: The directory under include/ that holds its prelude.
        build: `mx.fast.metal_kernel` or `mx.fast.cuda_kernel`.
        wrap: `wrap(program, inputs, call)` returns the rest of the header, and the kernel's body.
        attributes: The function attributes that precede the signature that MLX generates.
        max_accumulators: The number of GEMM accumulators that a thread can keep in registers.
        core_count: That of an M3 Max or an H100, as MLX does not report the device's own.
        register_tile_rows: The row count of its matrix multiply-accumulate instruction.
        min_input_size: The minimum element count of an input. Metal passes a smaller one in the
            `constant` address space, which would change its pointer type.
    """

    name: str
    build: Callable[..., Any]
    wrap: Callable[[str, Sequence[str], str], tuple[str, str]]
    attributes: str
    max_accumulators: int
    core_count: int
    register_tile_rows: int
    min_input_size: int

    def build_kernel(self, signature: Signature) -> Callable[..., list[mx.array]]:
        name, declarations, inputs, outputs, strided_ranks = signature
        arguments = [_format_argument(each, dict(strided_ranks).get(each)) for each in inputs]
        call = f"run(context, modops::read_sizes(sizes), {', '.join([*arguments, *outputs])});"
        program, body = self.wrap(_expand_source(self.name, name), inputs, call)
        prelude = _expand_source(self.name, "launch")
        namespace = f"namespace modops {{\n{prelude}\n{declarations}\n{program}\n}}\n"
        kernel: Callable[..., list[mx.array]] = self.build(
            name=f"modops_{name}",
            input_names=["sizes", *inputs],
            output_names=list(outputs),
            header=namespace + self.attributes,
            source=body,
            ensure_row_contiguous=not strided_ranks,
        )
        return kernel


def _format_argument(name: str, rank: int | None) -> str:
    if rank is None:
        return name
    strides = ", ".join(f"{name}_strides[{axis}]" for axis in range(rank))
    return f"modops::make_strided({name}, {strides})"


def _wrap_metal(program: str, inputs: Sequence[str], call: str) -> tuple[str, str]:
    body = f"""
threadgroup float scratch[modops::SCRATCH_FLOATS];
uint3 position = threadgroup_position_in_grid;
uint group_id = position.y * threadgroups_per_grid.x + position.x;
uint local_id = thread_position_in_threadgroup.x;
{_PROLOGUE}
modops::{call}"""
    return program, body


def _wrap_cuda(program: str, inputs: Sequence[str], call: str) -> tuple[str, str]:
    # A slice can be contiguous yet misaligned for vector loads, which Python cannot detect. So the
    # program is compiled with both of the prelude's `load_masked`s, and each launch selects one.
    program = f"namespace aligned {{\n{program}\n}}\nnamespace unaligned {{\n{program}\n}}"
    aligned = " && ".join(f"modops::is_aligned({name})" for name in inputs)
    body = f"""
__shared__ __align__(16) float scratch[modops::aligned::SCRATCH_FLOATS];
unsigned group_id = blockIdx.y * gridDim.x + blockIdx.x;
unsigned local_id = threadIdx.x;
{_PROLOGUE}
if ({aligned}) modops::aligned::{call}
else modops::unaligned::{call}"""
    return program, body


# Without this bound, the compiler may use so many registers that a group does not fit a core.
_METAL_LAUNCH_BOUNDS = "[[max_total_threads_per_threadgroup(modops::THREADS)]]\n"

# MLX's own Metal GEMM has 32 to 64 accumulators per thread, and ours also holds gathered operands.
METAL = Dialect(
    "metal",
    mx.fast.metal_kernel,
    _wrap_metal,
    _METAL_LAUNCH_BOUNDS,
    max_accumulators=32,
    core_count=40,
    register_tile_rows=8,
    min_input_size=8,
)
CUDA = Dialect(
    "cuda",
    mx.fast.cuda_kernel,
    _wrap_cuda,
    "",
    max_accumulators=128,
    core_count=132,
    register_tile_rows=16,
    min_input_size=1,
)


def has_gpu() -> bool:
    """Whether ops are running on a GPU."""
    return mx.default_device().type == mx.gpu


@cache
def get_dialect() -> Dialect:
    """The dialect of this machine's GPU."""
    return METAL if mx.metal.is_available() else CUDA


@lru_cache(1)
def _find_source_files() -> dict[str, str]:
    """Paths by file name, which is unique in the package. A dialect's files have it as a prefix."""
    paths: dict[str, str] = {}
    for directory, _, names in os.walk(_PACKAGE_DIRECTORY):
        parent = os.path.basename(directory)
        prefix = f"{parent}/" if parent in (METAL.name, CUDA.name) else ""
        paths |= {
            prefix + name: os.path.join(directory, name) for name in names if name[-2:] == ".h"
        }
    return paths


@cache
def _expand_source(dialect: str, name: str) -> str:
    """A source with each `#include "file"` replaced once, and `dialect/` as the dialect's path.

    Comments and indentation are stripped, as MLX copies and hashes the text at every launch.
    """
    included = set()

    def expand_file(file_name: str) -> str:
        if file_name in included:
            return ""
        included.add(file_name)
        path = _find_source_files()[file_name.replace("dialect/", f"{dialect}/")]
        with open(path, encoding="utf-8") as source:
            text = source.read()
        return re.sub(r'#include "(.+)"', lambda match: expand_file(match[1]), text)

    text = "".join(expand_file(f"{stem}.h") for stem in name.split("__"))
    lines = (line.partition("//")[0].strip() for line in text.splitlines())
    return "\n".join(filter(None, lines))
