# This module has no Python face: see memory.pxd.
