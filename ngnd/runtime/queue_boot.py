"""The entry point of the program behind `ngn queue`. Like boot.py, it is run by its path."""

import os
import runpy
import sys

if __name__ == "__main__":
    runpy.run_path(os.path.join(os.path.dirname(__file__), "boot.py"))["import_package"]()
    from ngnd.runtime.queue.admin import main

    sys.exit(main())
