"""The one write path: check cells, encode tiles into a spool, then commit the shard."""
