def build(source, *, bfloat=True, matrix=True, sanitize=None):
    """The path of a library that runs the kernels of `source`. Raises CompileError with the log."""
    raise NotImplementedError
