"""The GPU's schedules, forced onto small matrices, and the plans of large ones."""

import itertools
import re

import numpy as np
import pytest

from metalrt import ops, reference
from metalrt._plan.plan import Target
from metalrt._shading.cuda.nvrtc import compile_program
from metalrt._shading.cuda.source import cuda_source
from metalrt._shading.kernels import metal_source
from metalrt.ops._linear import gpu_products, gpu_schedule
from metalrt.ops._linear.gpu_schedule import Schedule
from metalrt.ops._linear.layout import arrange
from metalrt.ops._linear.sources import GGUF_TYPES
from tests.ops.linear.matrices import matrix
from tests.support.arrays import assert_close, normal
from tests.support.plans import packed, plan_of

TARGETS = Target("metal", 32, True), Target("cuda", 132, True)

# Plans are kept by their options, so a forced one takes an eps that no other call has.
_fresh_eps = (1e-7 * (1 + i / 1000) for i in itertools.count(1))


def force(monkeypatch, schedule):
    monkeypatch.setattr(gpu_schedule, "group_rows", lambda *_: schedule.rows)
    monkeypatch.setattr(gpu_schedule, "schedule", lambda *_: schedule)


@pytest.mark.parametrize(
    "schedule",
    [
        Schedule(1, 1, 1, 128),
        Schedule(1, 1, 3, 192, early=True),
        Schedule(1, 1, 2, 128, early=True, ahead=True),
        Schedule(4, 1, 2, 128),
        Schedule(24, 1, 3, 192),
        Schedule(32, 2, 1, 128),
        Schedule(88, 2, 2, 128),
    ],
    ids=str,
)
def test_each_schedule(gpu, rng, monkeypatch, schedule):
    """An odd number of tiles, and five steps of which the last is short."""
    force(monkeypatch, schedule)
    rows, shape = schedule.rows + 1, (37, 1120)
    gate, up = (matrix(rng, "Q4_0", shape, gpu)[0] for _ in range(2))
    x, norm, residual = normal(rng, (rows, 1120)), normal(rng, 1120), normal(rng, (rows, 74))
    joined, eps = ops.Weight.join([gate, up]), next(_fresh_eps)
    y = ops.linear(gpu.array(x), joined, residual=gpu.array(residual), eps=eps)
    bound = 5e-3 if schedule.bands else 1e-5
    assert_close(y, reference.linear(x, joined, residual=residual), bound)
    y = ops.swiglu(gpu.array(x), gate, up, norm=gpu.array(norm), eps=eps)
    assert_close(y, reference.swiglu(x, gate, up, norm=norm, eps=eps), 2 * bound)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_results_stored_straight_from_the_fragments(gpu, rng, monkeypatch, activation):
    """Without split-K, in a group that the rows do not fill, and a tile that the columns do not.

    The second product has smaller groups than the first, which lays out its bands.
    """
    monkeypatch.setattr(
        gpu_products,
        "_schedule",
        lambda p, rows, experts, weight, up=None, **_: Schedule(24 if up else 16, 2, 1, 128),
    )
    gate, up = (matrix(rng, "Q4_0", (256, 96), gpu)[0] for _ in range(2))
    down = ops.Weight.join([matrix(rng, "Q4_0", (n, 256), gpu)[0] for n in (38, 14)])
    x, residual = normal(rng, (29, 96)), normal(rng, (29, 52))
    terms = {"activation": activation, "eps": next(_fresh_eps)}
    y = ops.mlp(gpu.array(x), gate, up, down, residual=gpu.array(residual), **terms)
    assert_close(y, reference.mlp(x, gate, up, down, residual=residual, **terms), 1e-2)
    y = ops.swiglu(gpu.array(x), gate, up, **terms)
    assert_close(y, reference.swiglu(x, gate, up, **terms), 1e-2)


@pytest.mark.parametrize(
    "formats",
    [
        ("Q4_K", "Q5_1", "Q6_K", "Q8_0", "IQ4_XS"),
        ("MLX4/64/bfloat16", "MLX8/32/float32", "Q5_K", "Q5_0"),  # the last two share their codes
        ("Q2_K", "Q3_K", "IQ3_S", "MXFP4"),
    ],
    ids=["gguf", "mlx", "small"],
)
def test_kernels_built_for_their_formats(gpu, rng, monkeypatch, formats):
    monkeypatch.setattr(gpu_products, "_OWN_KERNEL_WEIGHTS", 0)
    weight = ops.Weight.join([matrix(rng, format, (17, 512), gpu)[0] for format in formats])
    x = normal(rng, (1, 512))
    y = ops.linear(gpu.array(x), weight, eps=next(_fresh_eps))
    assert_close(y, reference.linear(x, weight), 1e-5)


@pytest.mark.parametrize("rows", [1, 35])
def test_five_splits(gpu, rng, monkeypatch, rows):
    """Rows of 16-byte multiples, and a joined part that starts between them."""
    force(monkeypatch, Schedule(1 if rows == 1 else 40, 1, 5, 160))
    weight = ops.Weight.join([matrix(rng, "Q4_0", (n, 2560), gpu)[0] for n in (22, 18)])
    x, terms = (
        normal(rng, (rows, 2560)),
        {"bias": normal(rng, 40), "residual": normal(rng, (rows, 40))},
    )
    placed = {name: gpu.array(array) for name, array in terms.items()}
    y = ops.linear(gpu.array(x), weight, **placed, eps=next(_fresh_eps))
    assert_close(y, reference.linear(x, weight, **terms), 1e-5 if rows == 1 else 5e-3)


def test_many_rows_for_each_expert(gpu, rng):
    shapes = (3, 64), (3, 32, 64), (3, 32, 64), (3, 64, 32)
    weights, x = [matrix(rng, "Q4_0", shape, gpu)[0] for shape in shapes], normal(rng, (100, 64))
    assert_close(ops.moe(gpu.array(x), *weights, k=2), reference.moe(x, *weights, k=2), 2e-2)


def planned(*parts):
    """A Weight with no memory behind it, from (type, shape) pairs."""
    packing = arrange([(GGUF_TYPES[type].layout, shape) for type, shape in parts])
    return ops.Weight._of(packed(packing.nbytes, dtype="uint8"), packing)


def kernel_names(target, function, rows, *weights, **options):
    x, norm = packed(rows, 2048, dtype="float32"), packed(2048, dtype="float32")
    plan = plan_of(target, function, x, *weights, norm=norm, **options)
    return [dispatch.kernel.name for dispatch in plan.dispatches]


@pytest.mark.parametrize("target", [*TARGETS, Target("metal", 32, False)], ids=str)
def test_a_normed_product_of_mixed_types_is_one_dispatch(target):
    sizes = {"Q5_K": 8192, "Q4_K": 4096, "Q8_0": 32, "F32": 32}
    weight = planned(*((type, (rows, 2048)) for type, rows in sizes.items()))
    assert kernel_names(target, ops.linear, 1, weight) == ["gemv"]
    many = ["make_bands", "gemm"] if target.has_matrix else ["gemv"]
    for rows in (8, 512):
        assert kernel_names(target, ops.linear, rows, weight) == many


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_experts_take_four_dispatches_and_prefill_sorts_them(target):
    def feed_forward(*experts):
        shapes = (512, 2048), (512, 2048), (2048, 512)
        return [planned(("Q4_K", (*experts, *shape))) for shape in shapes]

    weights = planned(("F32", (256, 2048))), *feed_forward(256)
    options = {"k": 8, "shared": (*feed_forward(), packed(2048, dtype="float32"))}
    assert len(kernel_names(target, ops.moe, 1, *weights, **options)) == 4
    assert "moe_sort" in kernel_names(target, ops.moe, 512, *weights, **options)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("shape", [(1, 256), (1024, 2048), (248_320, 1024)], ids=str)
def test_any_number_of_rows_has_a_grid_that_covers_it(target, shape):
    weight = planned(("Q4_K", shape))
    for rows in (*range(1, 67), 100, 513, 1030):
        x = packed(rows, shape[1], dtype="float32")
        last = plan_of(target, ops.swiglu, x, weight, weight).dispatches[-1]
        template = last.kernel.template
        step = 8 * int(template[4]) if last.kernel.name == "gemm" else int(template[3])
        assert (last.groups[0] - 1) * step < rows <= last.groups[0] * step
        assert last.kernel.threads <= 256


@pytest.mark.parametrize(("rows", "registers"), [(1, 72), (8, 80), (512, 255)])
def test_real_layers_take_the_registers_that_the_schedule_counts_on(rows, registers):
    gate, up = planned(("Q4_K", (9216, 2560))), planned(("IQ4_XS", (9216, 2560)))
    plan = plan_of(TARGETS[1], ops.swiglu, packed(rows, 2560, dtype="float32"), gate, up)
    source = cuda_source(metal_source(plan.dispatches[-1].kernel, "cuda"))
    log = compile_program(source, "sm_90", "--ptxas-options=-v").log
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= registers
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) < 128


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("rows", [24, 40, 100])
def test_a_large_product_pads_each_group_by_less_than_a_band(target, rows):
    x, weight = packed(rows, 2560, dtype="float32"), planned(("Q6_K", (9216, 2560)))
    last = plan_of(target, ops.linear, x, weight).dispatches[-1]
    assert last.groups[0] * (int(last.kernel.template[-1]) - 1) * 8 < rows


def test_subnormal_scales(gpu, rng):
    """Small weights have scales below float16's normal range."""
    weight = ops.Weight.from_array(normal(rng, (16, 64), scale=1e-4), device=gpu, quantize="Q8_0")
    x = normal(rng, (1, 64))
    assert np.abs(weight.dequantize()).max() > 0
    assert_close(ops.linear(gpu.array(x), weight), reference.linear(x, weight), 1e-5)


@pytest.mark.parametrize(
    ("rows", "shape", "at_once"),
    [(8, (5120, 17408), 18), (512, (5120, 17408), 8), (512, (2560, 9728), 8)],
)
def test_a_product_that_fits_one_wave_takes_no_second(rows, shape, at_once):
    """`at_once` is how many SIMD groups of these kernels a core of an H100 holds."""
    target, x = TARGETS[1], packed(rows, shape[1], dtype="float32")
    gemm = plan_of(target, ops.linear, x, planned(("Q4_K", shape))).dispatches[-1]
    simds = gemm.groups[0] * gemm.groups[1] * gemm.kernel.threads // 32
    assert 0.75 * at_once < simds / target.cores <= at_once
