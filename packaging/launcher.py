#!/usr/bin/env python3
"""The `steptape` that pip installs. It becomes the real command, which lies in the package beside its libraries."""

import importlib.util
import os
import signal
import sys


def main() -> None:
    package = importlib.util.find_spec("steptape")  # Importing it would load NumPy.
    for folder in (package and package.submodule_search_locations) or ():
        if os.path.exists(command := os.path.join(folder, "bin", "steptape")):
            os.environ.setdefault("STEPTAPE_RERUN_PYTHON", sys.executable)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execv(command, sys.argv)
    sys.stderr.write(f"steptape: the package that {sys.executable} finds has no command in it. Install it again\n")
    sys.exit(2)


if __name__ == "__main__":
    main()
