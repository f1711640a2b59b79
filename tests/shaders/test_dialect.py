"""Every shipped kernel passes the dialect check, and the checks catch planted mistakes."""

import collections
import re

import numpy as np
import pytest

from metalrt import CompileError
from metalrt._plan.kernels import CopyParams
from metalrt._shading import files, kernels, params
from tests.shaders.simulator import Fault, Library, dialect
from tests.shaders.simulator.forms import forms, usual_forms
from tests.shaders.simulator.instantiations import METAL_TARGETS, instantiations

pytestmark = pytest.mark.linux

HEADER = "#include <metal_stdlib>\nusing namespace metal;\n"
COPY = kernels.Kernel("strided_copy", ("uint",), 256)


def planned():
    return {kernel for target in METAL_TARGETS for kernel in instantiations(target)}


def test_the_doctors_cases_reach_every_kernel():
    assert {kernel.name for kernel in planned()} == set(kernels.signatures())


@pytest.mark.parametrize("listing", [kernels.signatures, params.definitions])
def test_a_second_kernel_or_struct_of_one_name_is_refused(monkeypatch, listing):
    names = files.names
    monkeypatch.setattr(files, "names", lambda pattern: 2 * names(pattern))
    with pytest.raises(ValueError, match="both define"):
        listing.__wrapped__()


@pytest.mark.parametrize("file", files.names("*/*.metal"))
def test_every_form_passes_even_without_bfloat(file):
    dialect.check_file(file)


def test_the_sweep_varies_every_template_argument():
    """Unless it has one value on every Mac. A new argument needs a sweep of its values."""
    values = collections.defaultdict(set)
    for name, signature in kernels.signatures().items():
        for kernel in (kernel for kernel in forms(signature.file) if kernel.name == name):
            for argument, value in zip(signature.template, kernel.template, strict=True):
                values[f"{name}.{argument}"].add(value)
    assert {argument for argument, taken in values.items() if len(taken) == 1} == {
        *(
            "attention_tiles.Steps",
            "attention_tiles.Ahead",
            "attention_tiles.RowTiles",
            "attention_tiles.Held",
            "delta_scan.Ahead",
        ),
        *("indexer_scores.KeyTiles", "indexer_scores.Threads", "gemm.Span", "gemv.Early"),
        *("gemv.Ahead", "moe_down.Ahead"),
    }


def test_what_metal_allows_and_cpp_does_not_passes():
    dialect.check(
        HEADER
        + """struct Pair { int a[2 * 1]; static constant constexpr int size = 2; };
        struct Shared { atomic_uint count; Pair pair; };
        template <typename T> T first(thread T (&items)[2]) { auto at = items; return *at; }
        kernel void f(constant Pair &p, device Pair *out, device bfloat *b) {
            threadgroup Shared shared;
            Pair own = p;
            shared.pair = own;
            out[first(own.a)] = shared.pair;
            b[0] = bfloat(1.5f);
        }"""
    )


MISTAKES = {
    "void g(float *x) {}": "must name its address space",
    "template <typename T> void g(const T &x) {}": "must name its address space",
    "void g(thread int &x) { char c = *(char *)&x; }": "must name its address space",
    "void g(device float *x) { threadgroup float *y = x; }": "cannot initialize a variable",
    "struct S { int get() const { return 1; } };": "its object's address space",
    "constexpr int n = 3;": "must be in the constant address space",
    "struct S { static constexpr int n = 3; };": "must be in the constant address space",
    "void g() { static int calls; }": "cannot be static",
    "void g(device bfloat *x) { x[0] = 1.5f; }": "converts to bfloat implicitly",
    "bfloat g(bfloat x) { return simd_sum(x); }": "no matching function",
    "ulong g(ulong x) { return simd_shuffle(x, 0); }": "no matching function",
    "int g(int a, uint b) { return min(a, b); }": "ambiguous",
    "float g(float x) { return log1p(x); }": "undeclared identifier",
    "void g() { int half = 2; }": "'half' is a type or a keyword",
    "void g(int fragment) {}": "'fragment' is a type or a keyword",
    "constant int level = 1; int g() { return level; }": "ambiguous",
    "int quad(int x) { return x; }": "redefinition of 'quad'",
    "void g() { long long x = 0; }": "long long",
    "int g() { return [] { return 1; }(); }": "lambdas",
    "int g(int n) { return n ? g(n - 1) : 0; }": "recursion",
    "float4 g(int4 x) { return (float4)x; }": r"write it as float4\(x\)",
    "struct S { int a, b; }; int g(S s) { auto [a, b] = s; return a; }": r"C\+\+17",
}


@pytest.mark.parametrize(("line", "message"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_mistakes_are_found_on_their_line(line, message):
    with pytest.raises(CompileError, match=rf"program_source:3:\d+: error: .*{message}"):
        dialect.check(HEADER + line)


def planted(source, old, new):
    assert old in source
    return source.replace(old, new, 1)


def test_a_missing_address_space_in_a_shipped_shader_is_found():
    source = planted(kernels.metal_source(COPY), "device Unit *target", "Unit *target")
    with pytest.raises(CompileError, match=r"copy\.metal:\d+:\d+: error: .* its address space"):
        dialect.check(source)


@pytest.mark.parametrize(
    ("file", "fault", "message"),
    [
        (
            "speculation/dflash2_select.metal",
            "char room[sizeof(H) == 4 && sizeof(P) == 2 && sizeof(S) == 4 ? -1 : 1];",
            "negative size",
        ),
        (
            "gdn/causal_conv1d.metal",
            "typename Wide<Silu>::type wide = 0;",
            "does not support long long",
        ),
    ],
    ids=["compiler", "lint"],
)
def test_a_fault_in_a_form_that_no_case_plans_is_found(monkeypatch, file, fault, message):
    wide = """template <bool> struct Wide { typedef int type; };
        template <> struct Wide<false> { typedef decltype(0ll) type; };\n"""
    source = re.sub(
        r"(template <[^>]*>\s*KERNEL void[^{]*\{)",
        rf"{wide}\1 {fault}",
        files.expanded(file),
        count=1,
    )
    monkeypatch.setattr(files, "expanded", lambda name: source)
    dialect.check(dialect.library(usual_forms(file)))
    with pytest.raises(CompileError, match=message):
        dialect.check_file(file)


def test_an_out_of_bounds_store_in_a_shipped_shader_is_found():
    packed = params.pack(CopyParams(count=5, shape=(5,), target_stride=(1,), axes=1, unit=4))
    buffers = [np.frombuffer(packed, np.int64), np.ones(1, np.uint32), np.zeros(5, np.uint32)]
    source = kernels.metal_source(COPY)
    Library(source).run(COPY.entry_name, buffers, 1, 256)
    assert buffers[2].all()
    with pytest.raises(Fault, match=r"out of bounds: write .* arg_target.*\n.*copy\.metal:\d+"):
        Library(planted(source, ">= p.count", "> p.count")).run(COPY.entry_name, buffers, 1, 256)


@pytest.mark.standin
def test_deleted_barriers_in_a_shipped_shader_are_found(monkeypatch, rng):
    import metalrt
    from metalrt import ops
    from tests.metal import standin

    scores = rng.standard_normal((1, 3000)).astype(np.float32)
    expanded = files.expanded
    monkeypatch.setattr(
        files, "expanded", lambda name: re.sub(r"threadgroup_barrier\(.*\)", "", expanded(name))
    )
    with standin.playing():
        dev = metalrt.Device("metal")
        with pytest.raises(metalrt.ExecutionError, match="race: no barrier separates"):
            ops.topk(dev.array(scores), 100)[0].numpy()
