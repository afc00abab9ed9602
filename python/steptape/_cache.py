"""Where Steptape keeps what it has compiled or worked out."""

import os
from pathlib import Path


def cache_directory() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("STEPTAPE_CACHE") or Path(caches, "steptape"))
