# This module has no Python face: see recording.pxd.
