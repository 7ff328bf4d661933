"""Weights that make a source sample look like a target sample, and a verdict on whether to trust them."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so the command line starts at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
