# This module has no Python face: see hazards.pxd.
