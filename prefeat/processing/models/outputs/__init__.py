"""Run a model as far as is needed, and keep the outputs that were asked for."""
