"""From an input to what a model takes: pixels and token ids."""
