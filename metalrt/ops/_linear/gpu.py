"""The products on a GPU."""


def _missing(*arrays: object, **options: object) -> None:
    raise ValueError("x must be on the CPU")


embedding = linear = swiglu = moe = _missing
