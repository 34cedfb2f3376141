"""The rows that run in the guest. `python -m guest.rows ROW` prints a JSON line per figure."""

import dataclasses
import json
import sys

from . import large, many, pressure, sources, starting, warm, workflows
from .figures import BrokenError
from .schedulers import clear

ROWS = {
    row.__name__: row
    for row in (
        *(starting.one, starting.crowd, starting.python),
        *(many.edit, many.load, many.memory, many.idle, pressure.flood),
        *(starting.shell, starting.api, starting.handler, starting.sandbox, starting.cron),
        *(starting.floor, starting.cold, starting.pileup, pressure.rate, pressure.overload),
        *(pressure.reload, pressure.retention, pressure.reader, many.control),
        *workflows.ROWS,
        *large.ROWS,
        *(warm.warm, warm.warm_memory),
        pressure.flood_secrets,
        *sources.ROWS,
    )
}


def main():
    clear()
    try:
        for figure in ROWS[sys.argv[1]]():
            print(json.dumps(dataclasses.asdict(figure)), flush=True)
    except BrokenError as error:
        return str(error)
    finally:
        clear()
    return 0


if __name__ == "__main__":
    sys.exit(main())
