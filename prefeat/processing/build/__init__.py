"""Running a teacher over its inputs, in this process or on a Dask cluster."""
