"""The entry point of a Python, api or handler job. It is run by its path, by any interpreter.

With the arguments `--main MODULE`, it calls that module's `main` in place of the runtime's.
"""

import gc
import os
import sys

OLDEST_PYTHON = (3, 9)


def import_package() -> None:
    """Import this copy of ngnd, without leaving the folder that holds it on `sys.path`."""
    here = os.path.dirname(os.path.abspath(__file__))
    path = [entry for entry in sys.path if entry not in (here, os.path.realpath(here))]
    sys.path[:] = [os.path.dirname(os.path.dirname(here)), *path]
    __import__("ngnd")
    sys.path[:] = path


if __name__ == "__main__":
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(sys.executable + " is too old: ngnd runs tasks on Python 3.9 or later")
    gc.disable()  # imports make little garbage; main enables it again
    import_package()
    module = sys.argv[2] if sys.argv[1:2] == ["--main"] else "ngnd.runtime.main"
    sys.exit(__import__(module, fromlist=["main"]).main())
elif __name__ == "__mp_main__":  # a child of multiprocessing, about to import the task file
    import_package()
    sys.dont_write_bytecode = True
