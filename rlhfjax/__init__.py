"""RLHF for language models as pure JAX functions. Importing this package loads `core` alone."""

from rlhfjax.core import *  # noqa: F403
from rlhfjax.core import __all__ as __all__
