# This module has only C functions: see layout.pxd.
