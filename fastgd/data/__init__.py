"""Validation and encoding of arrays, tables, streams and Dask collections."""
