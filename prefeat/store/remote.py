"""Reading a store at a URL, through fsspec."""
