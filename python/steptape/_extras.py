"""Imports the modules that need packages which Steptape does not install by itself."""

import contextlib
import sys
from collections.abc import Iterator

from .errors import Error


@contextlib.contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise Error(
            f"{purpose}, which {sys.executable} cannot import: {error}. Run: pip install 'steptape[{extra}]'"
        ) from None
