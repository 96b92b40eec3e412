"""The read path's inner loops, which Numba compiles once and keeps. It is loaded by the first read."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
