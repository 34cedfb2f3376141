"""The guest itself: its commands, clock, CPU time and memory."""

import contextlib
import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from .figures import BrokenError

HOME = Path("/opt/bench")
WORK = Path("/srv/bench")
CGROUPS = Path("/sys/fs/cgroup")
LENGTH = float(os.environ.get("BENCH_LENGTH", "1"))


def rounds(usual):
    return max(1, round(usual * LENGTH))


def sh(command, stdin=None):
    """The output of a shell line or an argument list, which must succeed."""
    shell = isinstance(command, str)
    done = subprocess.run(command, shell=shell, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise BrokenError(f"{command}: exit {done.returncode}: {done.stderr[-1000:]}")
    return done.stdout.strip()


def timed(*argv):
    """Milliseconds that a command takes."""
    began = time.perf_counter()
    sh(argv)
    return since(began)


def since(began):
    return (time.perf_counter() - began) * 1000


def sleep_until(moment):
    time.sleep(max(0, moment - time.time()))


def wait_for(condition, what, seconds=60, pause=0.1):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise BrokenError(f"gave up after {seconds} s waiting for {what}")
        time.sleep(pause)


def save(path, text):
    """By rename, as editors and deployment tools do."""
    draft = path.with_name(".draft")
    draft.write_text(text)
    draft.rename(path)


def members(*groups):
    pids = []
    for group in groups:
        for folder, _, _ in os.walk(CGROUPS / group):
            pids += _read(f"{folder}/cgroup.procs").split()
    return [pid for pid in map(int, pids) if pid not in (0, os.getpid())]  # 0: not the guest's


def name_of(pid):
    return _read(f"/proc/{pid}/comm").strip()


def megabytes(pids, kind="Pss"):
    return sum(_field(f"/proc/{pid}/smaps_rollup", kind) for pid in pids) / 1024


def switches(pids):
    """How often each of their threads has left a CPU."""
    threads = [path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/status")]
    kinds = ("voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")
    return {thread: sum(_field(thread, kind) for kind in kinds) for thread in threads}


def cpu_ms(pids=()):
    """CPU time so far: the whole guest's, less this program's, and some processes' by name."""
    spent = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            clock, name = ~pid << 3 | 2, name_of(pid)  # as clock_getcpuclockid(3) makes it
            spent[name] = spent.get(name, 0) + time.clock_gettime(clock) * 1000
    guest = _field(CGROUPS / "cpu.stat", "usage_usec") / 1000
    return spent | {"all": guest - time.process_time() * 1000}


def idle_cpu():
    """Milliseconds a second that the guest spends with no scheduler."""
    time.sleep(0.3)
    before = cpu_ms()["all"]
    time.sleep(0.7)
    return max(0, cpu_ms()["all"] - before) / 0.7


@contextlib.contextmanager
def sampling(probe, period):
    samples, over = [probe()], threading.Event()

    def sample():
        while not over.wait(period):
            samples.append(probe())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        over.set()
        thread.join()


@contextlib.contextmanager
def web_server(answer, on_request=None, tls=None):
    """The URL of a server on the guest's loopback, which sends what `answer()` gives.

    `on_request` gets each path, and `tls` is an SSLContext.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if on_request:
                on_request(self.path)
            body = answer()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(HTTPServer):
        request_queue_size = 128  # a tick's calls all come at once

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def _read(path):
    try:
        return Path(path).read_text()
    except OSError:  # it has just ended
        return ""


def _field(path, name):
    lines = (line.split() for line in _read(path).splitlines())
    return next((int(words[1]) for words in lines if words[0].rstrip(":") == name), 0)
