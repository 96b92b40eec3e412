"""From what users have (a folder, a table, shards, Python rows) to checked rows with keys."""

from prefeat.processing.inputs.rows import Inputs, Peek, Rows, load_rows, peek

__all__ = ["Inputs", "Peek", "Rows", "load_rows", "peek"]
