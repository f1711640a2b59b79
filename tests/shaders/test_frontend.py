import pytest

from metalrt import CompileError
from metalrt._shading.cuda.frontend import BufferArgument, PositionArgument, translate


def words(source):
    return " ".join(translate(source).code.split())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("void f(const device T *a, thread T &b);", "void f(const T *a, T &b);"),
        ("void f(constant P &p, constant const P *q);", "void f(const P &p, const P *q);"),
        ("void f(threadgroup T (&a)[2]);", "void f( T (&a)[2]);"),
        ("T x = *(threadgroup vec<T, 4> *)p;", "T x = *( vec<T, 4> *)p;"),
        ("constant float table[] = {1};", "MSL_CONSTANT float table[] = {1};"),
        ("static constant constexpr int n = 1;", "static constexpr int n = 1;"),
        ("#define SPACE constant\nint x = 1;", "#define SPACE const int x = 1;"),
        (
            "#define T(x) threadgroup x\nvoid f(T(int) *p);",
            "#define T(x) x void f(T(int) *p);",
        ),
        ('// device\nauto s = "constant";', '// device auto s = "constant";'),
    ],
)
def test_address_spaces_are_rewritten(source, expected):
    assert words(source) == expected


def test_threadgroup_variables_are_declared_for_their_kernel():
    code = words("kernel void f() {} kernel void g() { threadgroup S<1, 2> a[N * 2], b; }")
    assert code.endswith(
        "MSL_SHARED S<1, 2> a[N * 2], b; MSL_SHARED_DECLARED(1, a) MSL_SHARED_DECLARED(1, b) }"
    )


@pytest.mark.parametrize(
    "start",
    [
        "[[kernel, max_total_threads_per_threadgroup(2 * N)]]",
        "[[max_total_threads_per_threadgroup(2 * N)]] kernel",
        "[[max_total_threads_per_threadgroup(2 * N)]] [[kernel]]",
    ],
)
def test_an_entry_point_is_described_and_lines_stay(start):
    source = f"""#include <metal_stdlib>
        {start}
        void f(device const vec<float, 4> *a, constant uint &n [[buffer(0)]], device half *b,
               ushort2 at [[thread_position_in_grid]], uint width [[thread_execution_width]]) {{
            last_line();
        }}"""
    code, (entry,) = translate(source)
    assert (entry.name, entry.max_threads) == ("f", "2 * N")
    assert entry.arguments == (
        BufferArgument("a", 1, "vec<float,4>", "device", reference=False, written=False),
        BufferArgument("n", 0, "uint", "constant", reference=True, written=False),
        BufferArgument("b", 2, "half", "device", reference=False, written=True),
        PositionArgument("at", "thread_position_in_grid", "ushort", 2),
        PositionArgument("width", "threads_per_simdgroup", "uint", 1),
    )
    assert "[[" not in code
    assert "last_line" in code.splitlines()[4]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('#include "other.h"', "including anything but"),
        ("template <typename T> kernel void f(device T *x) {}", "a kernel in a template"),
        ("namespace n { kernel void f() {} }", "a namespace"),
        ("constant bool on [[function_constant(0)]];", "function_constant"),
        ("kernel void f(threadgroup float *x [[threadgroup(0)]]) {}", "not a buffer or a position"),
        ("kernel void f(texture2d<float> t [[texture(0)]]) {}", "not a buffer or a position"),
        ("kernel void f(float *x) {}", "must be a 'device' or 'constant' pointer"),
        ("kernel void f(float i [[thread_position_in_grid]]) {}", "type 'float' is not valid"),
        ("kernel void f(device T *a [[buffer(1)]], device T *b [[buffer(1)]]) {}", "distinct"),
        ("kernel void f(device T *a [[buffer(31)]]) {}", "below 31"),
        ("kernel void f() {} kernel void f() {}", "defined twice"),
        ("void g() { threadgroup float x; }", "must be declared in a kernel function"),
        ("kernel void f() { threadgroup float x = 0; }", "cannot be initialised"),
        ("kernel void f() { DECLARE(threadgroup, x); }", "through a macro"),
        ("kernel void f() { using T = threadgroup float; T x[4]; }", "type that is no pointer"),
        ("kernel void f() { typedef threadgroup float T; T x[4]; }", "type that is no pointer"),
        ("kernel void f() { double x; }", "'double' is not supported"),
        ("kernel void f() {", "never closed"),
    ],
)
def test_what_is_outside_the_subset_is_refused_with_its_line(source, message):
    with pytest.raises(CompileError, match=rf"^own\.metal:8: error: .*{message}"):
        translate(f'#line 7 "own.metal"\n\n{source}')


@pytest.mark.parametrize(
    ("macros", "statement"),
    [
        ("#define SHARED threadgroup", "SHARED float x[4];"),
        ("#define A threadgroup\n#define B A float", "B x;"),
        ("#define SHARED(T) \\\n threadgroup T", "SHARED(float) x[4];"),
        ("#define DECLARE(x) threadgroup float x", "DECLARE(x);"),
    ],
)
def test_a_threadgroup_variable_cannot_hide_behind_a_macro(macros, statement):
    with pytest.raises(CompileError, match="through a macro"):
        translate(f"{macros}\nkernel void f() {{ {statement} }}")


_SHARING_MACROS = "#define SHARED threadgroup\n#define POINTER threadgroup float *\n"


@pytest.mark.parametrize(
    "statement",
    [
        "threadgroup float *p, a[32];",
        "threadgroup float a[32], *p;",
        "threadgroup float a[32], (&r)[32] = a;",
        "threadgroup vec<float, 4> *p = g<1, 2>(x, y), *q, a;",
        "threadgroup float *p = i < 3 ? x : y, a[4], *q = i > 3 ? x : y;",
        "threadgroup float (*p)[4], a[4];",
        "threadgroup float *p{x}, a[4];",
        "for (threadgroup float *p = x, a[4];;) {}",
        "SHARED float *p, a[4];",
        "POINTER p, a[4];",
    ],
)
def test_threadgroup_pointers_and_variables_do_not_share_a_statement(statement):
    with pytest.raises(CompileError, match="in separate statements"):
        translate(f"{_SHARING_MACROS}kernel void f() {{ {statement} }}")


@pytest.mark.parametrize(
    "source",
    [
        "void f(threadgroup float *p, int n); int a, b;",
        "threadgroup float *f(int a, int b) { return 0; } int c, d;",
        "void f() { threadgroup float *p = g<A, B, C>(x, y), *q = i < 2 ? x : y, &r = *p; }",
        "void f() { auto p = static_cast<threadgroup float *>(x), q = y; }",
        "void f(POINTER p, int n) { POINTER q = p, *r; }",
    ],
)
def test_other_commas_after_a_threadgroup_pointer_are_left_alone(source):
    assert "MSL_SHARED" not in translate(_SHARING_MACROS + source).code
