"""Dask clusters, and running plain tasks on them."""
