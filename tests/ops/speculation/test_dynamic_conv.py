from functools import partial

import numpy as np
import pytest

from metalrt._cases import map_arrays
from metalrt.ops._speculation import reference
from metalrt.ops._speculation.dynamic_conv import dynamic_conv
from tests.support.arrays import assert_close, normal
from tests.support.layouts import relaid


@pytest.mark.parametrize(
    ("rows", "taps", "groups", "group"),
    [(8, 2, 9, 16), (5, 3, 7, 3), (2, 4, 1, 37), (1, 1, 130, 1), (3, 0, 2, 2), (0, 2, 2, 2)],
)
@pytest.mark.parametrize("added", [False, True])
def test_matches_the_reference_in_any_layout(put, rng, rows, taps, groups, group, added):
    shape = (3, rows, groups * group)
    shapes = (shape, (taps, shape[-1]), (3, rows, taps, groups))
    args = map_arrays(partial(relaid, rng), tuple(normal(rng, each) for each in shapes))
    residual = relaid(rng, normal(rng, shape)) if added else None
    out = put(relaid(rng, np.full(shape, np.nan, np.float32), written=True))
    dynamic_conv(*put(args), residual=put(residual), out=out)
    assert_close(out, reference.dynamic_conv(*args, residual=residual), 1e-6)


def test_refuses_groups_that_do_not_divide_the_channels(rng):
    with pytest.raises(ValueError, match="delta must have a number of groups that divides D = 8"):
        dynamic_conv(normal(rng, (1, 2, 8)), normal(rng, (2, 8)), normal(rng, (1, 2, 2, 3)))
