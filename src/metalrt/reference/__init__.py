"""A plain float64 NumPy twin of each op, with the same name and arguments."""
