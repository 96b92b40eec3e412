"""The one read path: select cells, plan their tiles, then run the plan."""
