"""Storage at a URL, through fsspec."""
