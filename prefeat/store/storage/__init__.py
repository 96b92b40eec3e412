"""Folders and URLs as files and byte ranges. Nothing here knows what the bytes mean."""
