"""The zygote's entry script. The daemon sends it `sys.path` first, since `site` is not loaded."""

import json
import os
import sys

if __name__ == "__main__":
    path, open_files = json.loads(os.read(0, 1 << 17))
    sys.path += path
    from ngnd.supervisor.zygote import main

    main(open_files)
