"""Sample calls of the chunked delta rule."""

from collections.abc import Iterator

import numpy as np

from metalrt._batch import Batch
from metalrt._cases import Case
from metalrt.ops._gdn.inputs import Heads, rule_inputs


def cases() -> Iterator[Case]:
    """One for each dtype. Between them they have every key width, so one panel and several."""
    rng = np.random.default_rng(0)
    options = {"method": "chunked", "qk_l2norm": True}
    packed = Batch(offsets=[0, 40, 43], keep=[7, 3])
    for dtype, heads, batch, tolerance in (
        ("bfloat16", Heads(1, 2, 128, 32), None, 1e-2),
        ("float16", Heads(1, 1, 144, 17), None, 1e-2),
        ("float32", Heads(1, 2, 24, 20), packed, 1e-5),
    ):
        arguments = rule_inputs(rng, (1, 43), heads, dtype, slots=2)
        label = f"chunked, {dtype}, K = {heads.key_dim}"
        yield Case("gated_delta_rule", label, arguments, {**options, "batch": batch}, tolerance)
