"""Where a cell's bytes lie: shards, tiles and their codec."""
