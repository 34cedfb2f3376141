import os
import shutil
import tempfile
import textwrap

import pytest

from ngnd.core import locations
from ngnd.sources.check import check
from ngnd.sources.settings_file import load_settings
from tests.support import need
from tests.support.catalog import Watched


@pytest.fixture
def watched(tmp_path):
    made = Watched(tmp_path / "project")
    yield made
    made.close()


@pytest.fixture
def service():
    need(os.geteuid() == 0, "the service's rules of trust need root")
    root = tempfile.mkdtemp()  # pytest's own folders are closed to other users
    os.chmod(root, 0o755)
    made = Watched(root, service=True)
    made.write("ngn.yaml", "defaults: {user: nobody}")
    yield made
    made.close()
    shutil.rmtree(root)


@pytest.fixture
def load(tmp_path):
    """Checks a project with one task file, and gives its tasks and problems."""

    def load(content, name="job.yaml", settings=""):
        data = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip().encode()
        (tmp_path / "tasks").mkdir(exist_ok=True)
        (tmp_path / "tasks" / name).write_bytes(data)
        (tmp_path / "ngn.yaml").write_text(textwrap.dedent(settings))
        return check(load_settings(locations.project(str(tmp_path))))

    return load


@pytest.fixture
def task(load):
    def task(*args, **options):
        tasks, problems = load(*args, **options)
        assert problems == []
        (only,) = tasks
        return only

    return task


@pytest.fixture
def problem(load):
    def problem(*args, **options):
        tasks, problems = load(*args, **options)
        assert tasks == []
        (only,) = problems
        assert "fault in ngnd" not in only.message
        return only

    return problem
