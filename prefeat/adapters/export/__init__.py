"""Chosen fields and records as one safetensors or HDF5 file."""

from prefeat.adapters.export.fields import export

__all__ = ["export"]
