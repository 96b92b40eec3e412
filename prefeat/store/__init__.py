"""The format on disk, with the one write path and the one read path."""
