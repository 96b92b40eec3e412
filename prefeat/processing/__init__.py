"""Teachers, their inputs, and the Dask graphs that build and verify stores."""
