"""Unusual but valid layouts, and hostile index values, for seeded property tests."""

import numpy as np

INT32 = np.iinfo(np.int32)


def _empty(rng, shape, dtype, *, reverse, misalign):
    """A view with its axes in random order in memory, each with a random step and padding."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    strides, span = [0] * len(shape), dtype.itemsize
    for axis in reversed(order):
        strides[axis] = span * (2 if rng.random() < 0.2 else 1)
        span = strides[axis] * (max(shape[axis], 1) + int(rng.choice([0, 0, 1, 3])))
    start = int(rng.integers(1, 16)) if misalign else dtype.itemsize * int(rng.choice([0, 0, 1, 3]))
    view = np.ndarray(shape, dtype, np.zeros(start + span, np.uint8), start, strides)
    flips = [slice(None, None, -1 if reverse and rng.random() < 0.5 else 1) for _ in shape]
    return view[(*flips, ...)]


def relaid(rng, array, written=False):
    """An equal array that is transposed, sliced, reversed or misaligned, at random.

    Unless it is to be `written`, an axis along which it is constant may be broadcast.
    """
    array = np.asarray(array)
    source = array
    if not written and array.size:
        for axis in range(array.ndim):
            first = source.take([0], axis)
            if np.broadcast_to(first, source.shape).tobytes() == source.tobytes():
                source = first if rng.random() < 0.7 else source
    odd = {"reverse": rng.random() < 0.2, "misalign": rng.random() < 0.15}
    view = _empty(rng, source.shape, array.dtype, **odd)
    view[...] = source
    return view if source.shape == array.shape else np.broadcast_to(view, array.shape)


def garbage(rng, shape):
    """int32 values that mix plausible indices with extreme ones."""
    extremes = [INT32.min, INT32.min + 1, -(2**30), -2, -1, 2**16, 2**30, INT32.max - 1, INT32.max]
    kinds = [
        rng.integers(-3, 12, shape),
        rng.integers(-300, 3000, shape),
        rng.choice(extremes, shape),
        rng.integers(INT32.min, INT32.max, shape),
    ]
    return np.asarray(np.choose(rng.choice(4, shape, p=[0.45, 0.15, 0.3, 0.1]), kinds), np.int32)
