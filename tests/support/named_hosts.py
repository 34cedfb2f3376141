"""Real daemons that share definitions and a coordinator, each under a host name of its own."""

import json
import os
import textwrap

from tests.support import postgres
from tests.support.project import Project

# Python imports this as it starts. A UTS namespace would need rights that a test may lack.
_RENAME_HOST = """\
import os
real = os.uname()
os.uname = lambda: os.uname_result((real[0], os.environ["WHO"], *real[2:]))
"""


class NamedHosts:
    """Makes the hosts of one fleet. Their jobs can append lines to the file $NOTES."""

    def __init__(self, folder):
        self.folder = folder
        self.files = {}  # the definitions, by name
        self._hosts = {}
        (folder / "site").mkdir()
        (folder / "site/sitecustomize.py").write_text(_RENAME_HOST)
        (folder / "notes").touch()

    def define(self, *tasks):
        manual = [
            task if {"every", "after", "schedule"} & set(task) else task | {"schedule": "@manual"}
            for task in tasks
        ]
        self.files["all.yaml"] = json.dumps(manual)

    def define_python(self, key, body, header='timing = "@manual"'):
        """`body` may call `note(*words)`."""
        self.files[f"{key}.py"] = (
            f"import os, time\n{header}\n"
            "def note(*words):\n"
            "    with open(os.environ['NOTES'], 'a') as file:\n"
            "        file.write(' '.join(map(str, words)) + '\\n')\n"
            f"def task(ctx):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        )

    def start(self, name, url, settings=""):
        """Start a host, or start it again. With no `url` it is in no fleet."""
        host = self._hosts.setdefault(name, Project(self.folder / name))
        host.configure((f"coordinator: {url}\n" if url else "") + settings)
        for file, text in self.files.items():
            host.write(f"tasks/{file}", text)
        path = os.pathsep.join(filter(None, [f"{self.folder}/site", os.getenv("PYTHONPATH")]))
        return host.start(WHO=name, NOTES=str(self.folder / "notes"), PYTHONPATH=path)

    def notes(self, *first_words):
        """The rest of each line that begins with these words."""
        lines = [line.split() for line in (self.folder / "notes").read_text().splitlines()]
        count = len(first_words)
        return [words[count:] for words in lines if tuple(words[:count]) == first_words]

    def close(self):
        for host in self._hosts.values():
            host.close()
        for host in self._hosts.values():
            assert "Traceback" not in host.log and postgres.PASSWORD not in host.log, host.log


def faults(host, key):
    """A task's stored faults, by kind."""
    [row] = host.rows("SELECT faults FROM tasks WHERE key = ?", key)
    return {fault["kind"]: fault for fault in json.loads(row["faults"] or "[]")}
