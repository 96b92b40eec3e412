"""From what users have (a folder, a table, Python rows) to checked rows with keys."""

from prefeat.processing.inputs.rows import Inputs, Rows, load_rows

__all__ = ["Inputs", "Rows", "load_rows"]
