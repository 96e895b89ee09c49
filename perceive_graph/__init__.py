"""A compiler for attention visibility: write who sees whom, prove it, and get fast masks.

`__init__.pyi` lists the public names. Each loads on first use, so that checking a spec never
imports torch.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
