"""The program that a Python, api or handler job starts as. Any Python may run it, by its path."""

import gc
import os
import sys

OLDEST = (3, 9)


def import_package() -> None:
    """Load this copy of ngnd, and leave neither it nor its neighbours on the path."""
    here = os.path.dirname(os.path.abspath(__file__))
    path = [entry for entry in sys.path if entry not in (here, os.path.realpath(here))]
    sys.path[:] = [os.path.dirname(os.path.dirname(here)), *path]
    __import__("ngnd")
    sys.path[:] = path


if __name__ == "__main__":
    if sys.version_info < OLDEST:
        sys.exit(sys.executable + " is too old: ngnd runs tasks on Python 3.9 or later")
    gc.disable()  # until all is loaded, which leaves little garbage
    import_package()
    from ngnd.runtime.main import main

    sys.exit(main())
elif __name__ == "__mp_main__":  # a child of multiprocessing, about to import the task file
    import_package()
    sys.dont_write_bytecode = True
