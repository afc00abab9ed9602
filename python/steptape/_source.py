"""What the extension needs from Python to describe a source line."""

import glob
import linecache
import os
import sys

from ._signals import raise_if_from_handler

# A global of the code that torch.compile has written and Steptape has marked. It numbers the graph's first site.
MARKED_CODE = "_steptape_code"


def installed_folders() -> list[str]:
    """The standard library, and each folder on the path that pip has installed into, as with `--target`."""
    folders = [folder for folder in sys.path[1:] if folder and glob.glob("*.dist-info", root_dir=folder)]
    return [os.path.join(folder, "") for folder in (os.path.dirname(os.__file__), *folders)]


def text_of_line(file: str, number: int) -> str:
    """linecache also has the cells of a notebook. This raises only what a signal handler has raised meanwhile."""
    try:
        return linecache.getline(file, number)
    except Exception as error:
        raise_if_from_handler(error)
        return ""
