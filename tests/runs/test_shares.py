"""The weights and scores by which the kernel ranks jobs."""

import os
import random
import subprocess
from itertools import pairwise
from pathlib import Path

from ngnd.core.task import FileTarget, Task
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.executor.shares import cpu_weight
from ngnd.supervisor import oom
from ngnd.system.processes import descendants, sum_proc_fields
from tests.support import wait_for


def test_each_nice_has_a_weight_that_systemd_accepts_and_none_outranks_a_lower_one():
    def weight(nice):
        return cpu_weight(
            Task(key="job", timing=ManualTrigger(), target=FileTarget(("true",)), nice=nice)
        )

    weights = [weight(nice) for nice in range(-20, 20)]
    assert all(10_000 >= higher >= lower >= 1 for higher, lower in pairwise(weights))
    assert (weight(None), weight(0), weight(19)) == (100, 100, 1)


def test_each_process_of_a_job_scores_as_the_whole_job_would():
    rng = random.Random(1)
    script = "sleep 600 & (sleep 600 & setsid sleep 600 & wait) & wait"
    with subprocess.Popen(["sh", "-c", script]) as shell:
        wait_for(lambda: len(descendants(shell.pid)) == 4, "the shell's descendants")
        pids = [shell.pid, *descendants(shell.pid)]
        try:
            for _ in range(20):
                total_bytes = rng.randrange(1 << 29, 1 << 36)
                job_bytes = rng.randrange(1 << 24, total_bytes * 3 // 4)
                oom.score_as_one(pids, job_bytes, total_bytes)
                for pid in pids:
                    own_bytes = sum_proc_fields([pid], "status", "VmRSS")[0] * 1024
                    adjustment = int(Path(f"/proc/{pid}/oom_score_adj").read_text())
                    score = adjustment + 1000 * own_bytes / total_bytes
                    assert abs(score - oom.JOB_SCORE - 1000 * job_bytes / total_bytes) < 5
        finally:
            for pid in pids:
                os.kill(pid, 9)
