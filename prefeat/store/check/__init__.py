"""Checking and repairing a store, as plain functions that need no scheduler."""

from prefeat.store.check.store import check_store
from prefeat.store.check.verification import Verification

__all__ = ["Verification", "check_store"]
