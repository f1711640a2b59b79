# This module has no Python face: see program.pxd.
