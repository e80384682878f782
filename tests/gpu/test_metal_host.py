"""The host build of Metal source must reject what Metal's compiler and runtime reject."""

import re
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_modops._gpu import dialects
from tests import conftest, metal_host

needs_host = pytest.mark.skipif(
    "metal_on_host" not in conftest.KERNEL_PATHS, reason="kernels run on this machine's own GPU"
)


BOUNDS = "[[max_total_threads_per_threadgroup(64)]]"
LOCAL_ID = "thread_position_in_threadgroup.x"
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SHARED = "threadgroup float s[8];"


def run_kernel(source, size=8, header="", bounds=BOUNDS, thread_count=64):
    kernel = metal_host.build(
        name="example", input_names=["x"], output_names=["y"], source=source, header=header + bounds
    )
    options = dict(grid=(thread_count, 1, 1), threadgroup=(64, 1, 1), init_value=None)
    inputs = [mx.ones(size)]
    return kernel(inputs=inputs, output_shapes=[(1,)], output_dtypes=[mx.float32], **options)[0]


@needs_host
@pytest.mark.parametrize(
    ("valid", "invalid"),
    [
        ("const device float* p = x;", "const float* p = x;"),
        ("device float* p = y;", "threadgroup float* p = y;"),
        ("float d = 1;", "double d = 1;"),
        ("bfloat16_t b = bfloat16_t(x[0]);", "bfloat16_t b = x[0];"),
        ("bfloat16_t b = bfloat16_t(1.0f);", "bfloat16_t b = 1.0f;"),
        ("bfloat16_t b = bfloat16_t(float(half(1)));", "bfloat16_t b = half(1);"),
        ("float f = float(bfloat16_t(x[0]));", "half h = bfloat16_t(x[0]);"),
        ("int n = min(1, 2);", "int n = min(1, 2u);"),
        ("float f = precise::log(2.0f);", "float f = precise::log(2);"),
        ("float f = precise::fmax(x[0], 0.0f);", "float f = fmax(x[0], 0.0f);"),
        ("int kernel_size = 1;", "int device = 1;"),
        ("int kernels = 1;", "int kernel = 1;"),
        ("int halves = 1;", "int half = 1;"),
        ("threadgroup float big[8192];", "threadgroup float big[8193];"),
        ("float some[1];", "float none[0];"),
        ("const int n = 2; float some[n];", "int n = 2; float some[n];"),
        ("if (true) {}", "if constexpr (true) {}"),
    ],
)
def test_rejects_statements(valid, invalid):
    assert run_kernel(f"{valid} y[0] = x[0];").item() == 1
    with pytest.raises(RuntimeError, match="Unable to build"):
        run_kernel(f"{invalid} y[0] = x[0];")


@needs_host
@pytest.mark.parametrize(
    ("declaration", "valid", "invalid"),
    [
        # Metal 4.1 puts `this` in the generic address space.
        ("struct S { float v; thread float& get() ? { return v; } };", "thread", ""),
        ("void set(thread int&) {} struct S { int v; void f() ? { set(v); } };", "thread", ""),
        # Earlier versions put it in the `thread` address space.
        ("struct S { void f() {} }; void g(? S& s) { s.f(); }", "thread", "threadgroup"),
        # Clang finds no common type for structs in different spaces, and Metal is built on Clang.
        ("struct S {}; S f() { return {}; } S g(S s) { return ?; }", "f()", "true ? s : f()"),
        ("? constexpr int N = 1;", "constant", "thread"),
        (
            "int f(? int& n) { return n; } constant int N = 1; int g() { return f(N); }",
            "constant",
            "thread const",
        ),
    ],
)
def test_rejects_address_spaces(declaration, valid, invalid):
    assert run_kernel("y[0] = x[0];", header=declaration.replace("?", valid)).item() == 1
    with pytest.raises(RuntimeError, match="Unable to build"):
        run_kernel("y[0] = x[0];", header=declaration.replace("?", invalid))


@needs_host
def test_a_small_input_is_in_another_address_space():
    with pytest.raises(RuntimeError, match="Unable to build"):
        run_kernel("const device float* p = x; y[0] = *p;", size=7)


@needs_host
@pytest.mark.parametrize(
    "source",
    [
        "y[0] = x[8];",
        "float unset; y[0] = unset;",
        f"{SHARED} y[0] = s[0];",
        f"{SHARED} int i = 8; y[0] = s[i];",
    ],
)
def test_out_of_bounds_and_uninitialized_reads_return_nan(source):
    assert mx.isnan(run_kernel(source)).item()


@needs_host
@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("y[1] = 0.0f;", {}, "out of bounds"),
        (f"{SHARED} int i = 8; s[i] = 0.0f;", {}, "out of bounds"),
        (f"if ({LOCAL_ID}) {BARRIER}", {}, "deadlock"),
        (f"if ({LOCAL_ID} < 32) {BARRIER} else {BARRIER}", {}, "deadlock"),
        (f"y[0] = {LOCAL_ID} % 2 ? simd_shuffle(1.0f, 0) : simd_shuffle(2.0f, 1);", {}, "deadlock"),
        ("y[0] = simd_shuffle(1.0f, 32);", {}, "does not exist"),
        ("y[0] = x[0]; /* \N{DEGREE SIGN} */", {}, "ASCII"),
        ("y[0] = x[0];", {"bounds": ""}, "more threads"),
        ("y[0] = x[0];", {"thread_count": 0}, "empty grid"),
    ],
)
def test_detects_run_time_errors(source, options, message):
    with pytest.raises(AssertionError, match=message):
        run_kernel(source, **options)
    assert run_kernel(f"{BARRIER} y[0] = x[0];").item() == 1


@needs_host
@pytest.mark.parametrize("value", ["1.00390625f", "1.01171875f", "-1.004f", "3.4e38f"])
def test_rounds_to_the_nearest_even_bfloat(value):
    expected = mx.array(float(value[:-1])).astype(mx.bfloat16)
    assert run_kernel(f"y[0] = float(bfloat16_t(x[0] * {value}));").item() == expected.item()


def read_metal_sources():
    paths = (path for name, path in dialects._find_source_files().items() if name[:5] != "cuda/")
    return [re.sub("//.*", "", Path(path).read_text()) for path in paths]


def test_no_source_uses_features_that_metal_lacks():
    """Metal 3.1 has no lambdas, derived classes, static variables in functions or `long long`."""
    unsupported = re.compile(
        r"\[[=&]?\]\s*[({]|\b(?:struct|class) \w+\s*:|\bstatic (?!INLINE|CONSTANT)|long long"
    )
    assert all(
        map(
            unsupported.search, ["f([=](int i) {})", "struct A : B {", "static int n;", "long long"]
        )
    )
    assert [match[0] for text in read_metal_sources() for match in unsupported.finditer(text)] == []


def test_every_pointer_and_reference_names_its_address_space():
    """Metal requires it. Clang treats an unqualified one as `thread`, and so reports nothing."""
    declaration = re.compile(r"(\w+ )?(?:const )?\b[\w:]+(?:<[^<>]*>)?[*&][ >]")
    spaces = {"GLOBAL ", "SHARED ", "LOCAL ", "device ", "threadgroup ", "thread "}
    matches = [match for text in read_metal_sources() for match in declaration.finditer(text)]
    assert len(matches) > 30
    assert [match[0] for match in matches if match[1] not in spaces] == []
