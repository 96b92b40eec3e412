"""From a name or a folder to a model: its files, their hashes, and its parts."""
