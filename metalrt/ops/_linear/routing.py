"""route: a router's choice of experts."""

from metalrt._op import op
from metalrt._plan.checks import within
from metalrt._plan.declaration import Floats
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._linear import kernels
from metalrt.ops._linear.checks import check_input, single
from metalrt.ops._linear.gpu_products import add_product, readable, readable_input
from metalrt.ops._linear.layout import Input, Packed, Packing, Routing
from metalrt.ops._linear.sources import Bytes
from metalrt.ops._linear.weight import Weight, require_weight


def plan_input(p: Planner, x: Layout, norm: Layout | None, eps: float) -> Input:
    """x as a matrix that the target's kernels can read."""
    source = Input(p.dense_rows(p.matrix(x)), norm, eps)
    return source if p.target.is_cpu else readable_input(p, source)


def contiguous_routing(p: Planner, *arrays: Layout) -> Routing:
    return Routing(*(p.matrix(a if a.contiguous else p.staged(a)) for a in arrays))


def plan_routing(
    p: Planner,
    source: Input,
    router: Packed,
    routing: Routing,
    normalize: bool,
    bias: Layout | None,
    scales: Layout | None = None,
    vector: Layout | None = None,
) -> None:
    """Fills `routing`. On a GPU that includes the shared expert's weight, from `vector`."""
    (x, norm, eps), (rows, k), (count, width) = source, routing.chosen.shape, router.packing.shape
    if p.target.is_cpu:
        bias, part = bias and p.matrix(bias), router.packing.parts[0].struct()
        whole = kernels.RouterParams(x, norm, bias, scales, part, rows, width, k, normalize, eps)
        return kernels.cpu_route(
            p, whole, router=router.data, chosen=routing.chosen, shares=routing.shares
        )
    logits = p.scratch((rows, count), "float32")
    add_product(p, source, router, logits, bias=bias, exact=True)
    params = kernels.RouteParams(None, None, None, scales, width, count, k, normalize, eps)
    if vector:
        params = params._replace(x=x, norm=norm, vector=readable(p, vector))
    threads = 32 * (kernels.MOE_SIMDS if vector else 1)
    held = 4 if count <= 128 else 8 if count <= 256 else 16
    kernels.moe_route(p, params, rows, threads, Held=held, logits=logits, **routing._asdict())


@op("route", results=("chosen", "weights"))
def _route(
    p: Planner,
    x: Floats,
    router: Bytes,
    bias: Floats | None,
    scales: Floats | None,
    norm: Floats | None,
    *,
    packing: Packing,
    k: int,
    normalize: bool,
    eps: float,
) -> None:
    check_input(p, x, norm, eps)
    matrix = single(p, router, packing, "E", "K")
    p.match(bias, "E")
    p.match(scales, "E")
    shape = (*x.shape[:-1], within("k", k, 1, packing.rows))
    routing = contiguous_routing(p, *p.results((shape, "int32"), (shape, "float32")))
    plan_routing(p, plan_input(p, x, norm, eps), matrix, routing, normalize, bias, scales)


def route(
    x: A,
    router: Weight,
    *,
    k: int,
    normalize: bool = True,
    bias: Array | None = None,
    scales: Array | None = None,
    norm: Array | None = None,
    eps: float = 1e-6,
    out: tuple[A, A] | None = None,
) -> tuple[A, A]:
    """Returns the k best experts for each row of x [..., K], and their weights, for `experts`.

    The weights are the softmax of linear(x, router [E, K], bias), divided by the sum of the chosen
    ones if `normalize`, and then multiplied by each expert's entry of `scales` [E]. The results are
    int32 and float32 [..., k], best first. Ties go to the lower expert. `norm` is as in `linear`.
    """
    require_weight("route: router", router)
    arrays = x, router._data, bias, scales, norm
    return _route.run(arrays, (router._packing, k, normalize, eps), out)
