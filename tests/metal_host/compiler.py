"""Compiles Metal source into a shared library for the host, with Zig's Clang and linker."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

SOURCE_DIRECTORY = Path(__file__).parent
# Metal has no double, and no implicit narrowing to bfloat.
DIAGNOSTIC_FLAGS = [
    *("-nostdinc", "-pedantic-errors", "-Wno-unknown-attributes", "-Wno-duplicate-decl-specifier"),
    *("-Werror=double-promotion", "-Werror=implicit-float-conversion"),
]
METAL_3_FLAGS = ["-x", "c++", "-std=c++14", "-fno-exceptions", "-fno-rtti"]
# From Metal 4.1, `this` is in the generic address space, as it is in C++ for OpenCL.
METAL_4_FLAGS = ["-x", "clcpp", "-cl-std=clc++1.0", "-cl-no-stdinc", "-fsyntax-only"]
CODEGEN_FLAGS = [
    *("-O0", "-march=native", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-fno-asynchronous-unwind-tables", "-Wno-pass-failed"),
    "-ftrivial-auto-var-init=pattern",  # an uninitialized float is NaN
]
BUILTIN_VALUES = {
    "threadgroup_position_in_grid": "group_id % groups_per_row, group_id / groups_per_row",
    "threadgroups_per_grid": "groups_per_row",
    "thread_position_in_threadgroup": "local_id",
}
# A pipeline's thread limit depends on its register use, unless its kernel declares a maximum.
GUARANTEED_THREADS = 32

# Workers of pytest-xdist inherit the directory, so each kernel is built only once.
if "METAL_HOST_BUILDS" not in os.environ:
    TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="metal_host")
    os.environ["METAL_HOST_BUILDS"] = TEMPORARY_DIRECTORY.name
BUILD_DIRECTORY = Path(os.environ["METAL_HOST_BUILDS"])


class Pipeline(NamedTuple):
    entry: object
    max_threads: int
    shared_bytes: int


def run_zig(*arguments, text=None):
    command = [files("ziglang") / "zig", *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"Unable to build metal library from source\n{result.stderr}")


def build_cached(key, write_file):
    """The path of the file that `write_file(path)` creates, cached by `key` across workers."""
    path = BUILD_DIRECTORY / hashlib.sha256(key.encode()).hexdigest()
    if not path.exists():
        temporary_path = path.with_suffix(f".{os.getpid()}")
        write_file(temporary_path)
        temporary_path.replace(path)
    return path


def load_library(text, command, mode=ctypes.RTLD_LOCAL):
    """Links no runtime library, which Zig would first build. Python provides libc and libm."""

    def build(output_path):
        run_zig(*command, "-c", "-fPIC", "-o", f"{output_path}.o", "-", text=text)
        run_zig("ld.lld", "-shared", "--threads=1", f"{output_path}.o", "-o", output_path)
        os.remove(f"{output_path}.o")

    return ctypes.CDLL(build_cached(text, build), mode)


@cache
def load_scheduler():
    text = (SOURCE_DIRECTORY / "scheduler.c").read_text()
    library = load_library(text, ["cc", "-x", "c", "-O2"], ctypes.RTLD_GLOBAL)
    library.host_dispatch.restype = ctypes.c_char_p
    return library


@cache
def build_pipeline(text):
    assert text.isascii(), "MLX passes source to Metal as ASCII"
    load_scheduler()
    header = (SOURCE_DIRECTORY / "metal_stdlib.h").read_text()

    def check_as_metal_4(output_path):
        run_zig(
            "clang",
            *METAL_4_FLAGS,
            *DIAGNOSTIC_FLAGS,
            "-",
            text=header + text.replace("[[kernel]]", "kernel"),
        )
        output_path.touch()

    # Constants select no code at compile time, so one check covers all of their values.
    build_cached(header + re.sub(r"(?m)^CONSTANT int \w+ = -?\d+;$", "", text), check_as_metal_4)
    library = load_library(
        header + adapt_for_host(text), ["clang", *METAL_3_FLAGS, *DIAGNOSTIC_FLAGS, *CODEGEN_FLAGS]
    )
    return Pipeline(library.entry, library.max_threads(), library.shared_bytes())


def adapt_for_host(text):
    """`text` with the scheduler's threadgroup memory, and the exported symbols of a Pipeline."""
    name, parameters = re.search(r"\[\[kernel\]\] void (\w+)\((.*?)\) \{", text, re.DOTALL).groups()
    buffers = re.findall(r"\s*(.+\*) \w+ \[\[buffer", parameters)
    assert len(buffers) <= 31
    arguments = [f"({pointer_type})(ulong)buffers[{i}]" for i, pointer_type in enumerate(buffers)]
    arguments += [f"{{{BUILTIN_VALUES[each]}}}" for each in re.findall(r"uint3 (\w+)", parameters)]

    shared = re.search(r"(?m)^threadgroup float (\w+)\[(.*?)\];", text)
    if shared:
        pointer = f"threadgroup float* const {shared[1]} = (threadgroup float*)host_shared();"
        text = text.replace(shared[0], pointer)
    shared_bytes = f"sizeof(float[{shared[2]}])" if shared else 0
    declared = re.search(
        r"\[\[max_total_threads_per_threadgroup\((.+)\)\]\]\s*\[\[kernel\]\]", text
    )
    max_threads = declared[1] if declared else GUARANTEED_THREADS
    return f"""{text}
        static_assert({shared_bytes} <= 32768, "threadgroup memory");
        static_assert({max_threads} <= 1024, "threads in a threadgroup");
        #pragma GCC visibility push(default)
        extern "C" int shared_bytes() {{ return {shared_bytes}; }}
        extern "C" int max_threads() {{ return {max_threads}; }}
        extern "C" void entry(void** buffers, uint groups_per_row, uint group_id, uint local_id) {{
            {name}({", ".join(arguments)});
        }}
    """
