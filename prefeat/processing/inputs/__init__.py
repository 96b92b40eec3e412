"""From what users have (a folder, a table, shards, Python rows) to checked rows with keys."""

from prefeat.processing.inputs.rows import Rows, load_rows
from prefeat.processing.inputs.source import Inputs, Peek, peek

__all__ = ["Inputs", "Peek", "Rows", "load_rows", "peek"]
