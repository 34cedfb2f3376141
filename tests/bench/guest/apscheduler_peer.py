"""APScheduler as it comes, with `subprocess`: no isolation and no history."""

import json
import os
import signal
import socket
import subprocess
import sys

from apscheduler.schedulers.background import BackgroundScheduler

# By default it drops a fire that is a second late, which a burst's last ones may be.
scheduler = BackgroundScheduler(timezone="UTC", job_defaults={"misfire_grace_time": None})
with open(sys.argv[1]) as jobs:
    for argv, (second, minute, hour) in json.load(jobs):
        scheduler.add_job(subprocess.run, "cron", [argv], second=second, minute=minute, hour=hour)
scheduler.start()
with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
    manager.sendto(b"READY=1", os.environ["NOTIFY_SOCKET"])
signal.pause()
