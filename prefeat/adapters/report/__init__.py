"""What a store's values are like: `prefeat report`'s page, and a field's statistics."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
