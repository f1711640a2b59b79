# This module has no Python face: see operands.pxd.
