"""How long a folder of tasks takes to load, and one edit in it to reach the scheduler.

Usage: python tests/bench/loading.py [COUNT ...]
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from ngnd.core.locations import project
from ngnd.sources.catalog import Catalog
from ngnd.sources.settings_file import load_settings


def definition(number, edit=0):
    return (
        f'schedule: "{number % 60} {number % 24} * * *"\n'
        f"command: /usr/local/bin/job --number {number} --edit {edit}\n"
        "timeout: 20m\n"
    )


async def measure(root, label, count):
    changed = asyncio.Event()
    memory, cpu = psutil.Process().memory_info().rss, time.process_time()
    catalog = Catalog(load_settings(project(str(root))), why_cannot_run=lambda _: None)
    await catalog.start(lambda _: changed.set())
    cpu, memory = time.process_time() - cpu, psutil.Process().memory_info().rss - memory
    await asyncio.sleep(1)
    delays = []
    for edit in range(1, 21):
        changed.clear()
        (root / "tasks/.new").write_text(definition(0, edit))
        began = time.perf_counter()
        (root / "tasks/.new").rename(root / "tasks/job-0.yaml")
        await changed.wait()
        delays.append(time.perf_counter() - began)
        await asyncio.sleep(0.05)
    catalog.close()
    print(
        f"{count:>6} files, {label}: {cpu * 1000:4.0f} ms CPU, {memory / 1e6:4.1f} MB more;"
        f" an edit is live in {statistics.median(delays) * 1000:.1f} ms"
    )


for count in map(int, sys.argv[1:] or (10, 5000)):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "tasks").mkdir()
        for number in range(count):
            (root / f"tasks/job-{number}.yaml").write_text(definition(number))
        for label in ("first start", "restart"):
            asyncio.run(measure(root, label, count))
