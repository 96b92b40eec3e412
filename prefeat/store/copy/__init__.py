"""Copying a store's files, each checked as it is read and again where it arrives."""

from prefeat.store.copy.transfer import StoreCopy, open_place

__all__ = ["StoreCopy", "open_place"]
