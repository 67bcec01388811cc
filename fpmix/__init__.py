"""Mixed-precision training for JAX.

Names load on first use (see `__init__.pyi`), so that `fpmix_torch` can import `fpmix.config`
without loading JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
