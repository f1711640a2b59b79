"""Sample calls of every op, which between them reach every kernel, and their comparison."""
