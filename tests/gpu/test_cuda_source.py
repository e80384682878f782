"""The CUDA text of every kernel compiles. NVRTC needs no GPU for that."""

import ctypes
import sys
from functools import cache
from importlib.metadata import files

import mlx.core as mx
import pytest

from mlx_modops._cli.calls import draw_kernel_calls
from mlx_modops._cli.discovery import FAMILIES
from mlx_modops._gpu import dialects
from tests.stub_kernels import install_stub_dialect, skip_self_tests

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")

# The subset of MLX's own header that the kernels use.
MLX_HEADER = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint32_t = unsigned;
struct Strides { int64_t values[10]; int64_t operator[](int axis) const { return values[axis]; } };
"""
TYPE_NAMES = {
    mx.float32: "float",
    mx.float16: "__half",
    mx.bfloat16: "__nv_bfloat16",
    mx.bool_: "bool",
}


def find_file(distribution, prefix):
    return next(each.locate() for each in files(distribution) if each.name.startswith(prefix))


@cache
def load_nvrtc():
    ctypes.CDLL(find_file("nvidia-cuda-nvrtc", "libnvrtc-builtins.so"))
    return ctypes.CDLL(find_file("nvidia-cuda-nvrtc", "libnvrtc.so"))


def compile_source(text):
    """NVRTC's log if `text` has an error, and otherwise None. Only the syntax is checked."""
    nvrtc, program, log_size = load_nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    include_directory = find_file("nvidia-cuda-runtime", "cuda_fp16.h").parent
    options = [
        b"--device-as-default-execution-space",
        b"--gpu-architecture=compute_90",
        b"--fdevice-syntax-only",
        f"--include-path={include_directory}".encode(),
    ]
    assert not nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), text.encode(), b"k.cu", 0, None, None
    )
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 4)(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(log_size))
    log = ctypes.create_string_buffer(log_size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return log.value.decode() if status else None


def get_type_name(dtype):
    return TYPE_NAMES.get(dtype) or f"{str(dtype).rpartition('.')[2]}_t"


def generate_source(definition, inputs, output_dtypes):
    """The kernel with the signature that MLX gives it."""
    parameters = []
    for name, array in zip(definition["input_names"], inputs, strict=True):
        parameters.append(f"const {get_type_name(array.dtype)}* {name}")
        if f"{name}_strides" in definition["source"]:
            parameters.append(f"const __grid_constant__ Strides {name}_strides")
    for name, dtype in zip(definition["output_names"], output_dtypes, strict=True):
        parameters.append(f"{get_type_name(dtype)}* {name}")
    signature = f"__global__ void {definition['name']}({', '.join(parameters)})"
    return f"{MLX_HEADER}{definition['header']}{signature} {{{definition['source']}}}"


def collect_sources(family, dtype, monkeypatch):
    """One variant of each kernel that the samples of `check` launch, which is every kernel."""
    sources = {}

    def record_launch(definition, inputs, output_dtypes):
        sources[definition["name"]] = generate_source(definition, inputs, output_dtypes)

    install_stub_dialect(monkeypatch, dialects.CUDA, on_launch=record_launch)
    with skip_self_tests(monkeypatch):
        for each in draw_kernel_calls(FAMILIES[family], dtype):
            each.run_vjp(mx.zeros(each.infer_shape(), dtype))
    return sources


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_of_each_family_compile(family, dtype, monkeypatch):
    logs = {k: compile_source(v) for k, v in collect_sources(family, dtype, monkeypatch).items()}
    assert logs
    assert logs == dict.fromkeys(logs)


def test_an_error_in_a_template_is_reported(monkeypatch):
    source = collect_sources("dropout", mx.float32, monkeypatch)["modops_dropout"]
    assert "no member" in compile_source(source.replace("functor.apply(", "functor.missing("))
