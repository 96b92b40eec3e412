"""Dataset, Sampler and Loader."""
