"""Runs on a test host: tries `ngn` command lines, and prints each one's status and output.

Its standard input is a JSON list of argument lists. Forking after the imports keeps it quick.
"""

import json
import os
import signal
import sys
import time

from ngnd.cli import main, parsers

TIME_LIMIT_S = {"ui": 3}  # it serves until it is stopped


def attempt(arguments):
    with open(os.memfd_create("output"), "w+") as output:
        if (pid := os.fork()) == 0:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            signal.alarm(TIME_LIMIT_S.get(arguments[0], 60))
            sys.exit(main.main(arguments))
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        time.sleep(0.02)  # to stay within the limit on requests
        return status, output.read()


command_lines = json.load(sys.stdin)
for name in {arguments[0] for arguments in command_lines}:
    parsers.load_command(name)
print(json.dumps([attempt(arguments) for arguments in command_lines]))
