# This module has only C functions: see view.pxd.
