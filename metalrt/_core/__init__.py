"""The Cython handles over libmetalrt, one noun to a module."""
