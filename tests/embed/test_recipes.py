"""The manual's recipes as they stand, each on its real server with three workers."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import psutil
import pytest

from ngnd import PostgresSource, RowParser, Schedule, SqliteSource
from tests.support import need, postgres, wait_for
from tests.support.ports import reserve_port
from tests.support.schedules import write_examples

# The application's own code. A job waits for as long as there is a file `hold-USER`.
MAIL = """
import os, time

def note(text):
    with open("sent", "a") as file:
        file.write(f"{text} {os.getpid()}\\n")

def send(user):
    if "DJANGO_SETTINGS_MODULE" in os.environ:
        from django.contrib.contenttypes.models import ContentType
        ContentType.objects.count()
    note(f"began {user}")
    while os.path.exists(f"hold-{user}"):
        time.sleep(0.02)
    note(f"ended {user}")
"""
DJANGO_SETTINGS = """
import os
from urllib.parse import urlsplit

url = urlsplit(os.environ["DATABASE_URL"])
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "test", ["*"], "django_jobs"
INSTALLED_APPS = ["django.contrib.contenttypes"]
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": url.path[1:],
    "USER": url.username, "PASSWORD": url.password, "HOST": url.hostname, "PORT": url.port}}
"""
DJANGO_WSGI = "from django.core.wsgi import get_wsgi_application\napp = get_wsgi_application()"
GUNICORN = "gunicorn --workers 3 --bind 127.0.0.1:{port}"
RECIPES = {
    "fastapi": "uvicorn fastapi_app:app --workers 3 --port {port}",
    "flask": f"{GUNICORN} flask_app:app",
    "flask, preloaded": f"{GUNICORN} flask_app:app --preload",
    "django": f"{GUNICORN} django_wsgi:app",
    "django, preloaded": f"{GUNICORN} django_wsgi:app --preload",
}


class Site:
    """A folder with the recipes in it, and the server that runs one."""

    def __init__(self, folder):
        self.folder = folder
        self.env = dict(os.environ, HOME=str(folder))
        self.source = SqliteSource(folder / "jobs.db")
        write_examples(folder)
        (folder / "mail.py").write_text(MAIL)
        (folder / "sent").touch()
        self.port = reserve_port()

    def use_django(self, url):
        need(find_spec("django"), "django is not installed")
        postgres.query(url, "CREATE TABLE django_content_type (id int, app_label text, model text)")
        self.env |= {"DATABASE_URL": url, "DJANGO_SETTINGS_MODULE": "django_settings"}
        self.source = PostgresSource(url)
        (self.folder / "django_settings.py").write_text(DJANGO_SETTINGS)
        (self.folder / "django_wsgi.py").write_text(DJANGO_WSGI)
        hooks = self.folder / "gunicorn.conf.py"
        hooks.write_text(hooks.read_text().replace("flask_app", "django_jobs"))

    @contextlib.contextmanager
    def serve(self, command):
        words = command.format(port=self.port).split()
        need(find_spec(words[0]), f"{words[0]} is not installed")
        server = subprocess.Popen(
            [sys.executable, "-m", *words], cwd=self.folder, env=self.env, start_new_session=True
        )
        try:
            wait_for(lambda: self.request("GET", "health") == 200, "the server", 90)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()

    def request(self, method, path):
        try:
            return urlopen(Request(f"http://127.0.0.1:{self.port}/{path}", method=method)).status
        except HTTPError as error:
            return error.code
        except OSError:
            return None

    def repeat(self, user):
        """Add a repeating task, as a process that runs no schedule would."""
        target = {"type": "handler", "key": "remind", "args": {"user": user}}
        producer = Schedule().source(self.source).task(RowParser).background()
        producer.add({"key": f"remind/{user}", "every": "300ms", "target": target})

    def pids(self, event, user):
        lines = (self.folder / "sent").read_text().splitlines()
        return [int(line.split()[2]) for line in lines if line.startswith(f"{event} {user} ")]

    def wait_for_more(self, user, count):
        wanted = len(self.pids("ended", user)) + count
        wait_for(lambda: len(self.pids("ended", user)) >= wanted, f"runs for {user}", 60)


@pytest.fixture(scope="module")
def database():
    with postgres.Postgres() as server:
        yield server


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe(recipe, tmp_path, request):
    site = Site(tmp_path)
    database = request.getfixturevalue("database") if "django" in recipe else None
    if database:
        site.use_django(database.database())
    with site.serve(RECIPES[recipe]) as server:
        site.repeat(1)
        site.repeat(2)
        wait_for(
            lambda: len({*site.pids("ended", 1), *site.pids("ended", 2)}) == 3, "all three", 90
        )

        # One-off jobs from requests, and a removal.
        assert site.request("POST", "remind/10/0") == site.request("POST", "remind/11/1") == 200
        assert site.request("DELETE", "remind/2") == 200
        site.wait_for_more(1, 5)
        runs_at_removal = site.pids("began", 2)
        wait_for(lambda: site.pids("ended", 10) and site.pids("ended", 11), "the one-off jobs")

        # A worker is killed in mid-run. Its timeout of 30 s would free the task too, but later.
        hold = tmp_path / "hold-1"
        hold.touch()

        def held_worker():
            began = site.pids("began", 1)
            time.sleep(0.2)
            return len(began) > len(site.pids("ended", 1)) and began[-1]

        worker = psutil.Process(wait_for(held_worker, "a run to be held"))
        assert worker.ppid() == server.pid
        worker.kill()
        hold.unlink()
        runs = len(site.pids("began", 1))
        wait_for(lambda: len(site.pids("began", 1)) > runs, "the task to fire again", 15)

        if database:
            database.restart()
            assert site.request("POST", "remind/12/0") == 200
            site.wait_for_more(1, 4)
            wait_for(lambda: site.pids("ended", 12), "a job after the restart")

        # TERM waits for a run in flight.
        hold = tmp_path / "hold-13"
        hold.touch()
        assert site.request("POST", "remind/13/0") == 200
        wait_for(lambda: site.pids("began", 13), "the last job")
        server.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.wait(1.5)
        hold.unlink()
        server.wait(60)
    assert [len(site.pids("ended", user)) for user in (10, 11, 13)] == [1, 1, 1]
    assert site.pids("began", 2) == runs_at_removal
    assert [row["key"] for row in site.source.read()] == ["remind/1"]


def test_a_source_and_a_handler_that_use_djangos_orm_recover_from_a_restart(database, tmp_path):
    site = Site(tmp_path)
    site.use_django(database.database())
    program = """if True:
        import django_wsgi, django_jobs, mail, ngnd
        def read():
            mail.send(0)
            return [{"key": "job", "every": "200ms", "target": {"type": "handler", "key": "job"}}]
        (ngnd.Schedule().source(read).task(dict).sync("200ms").around(django_jobs.fresh_connections)
            .registry(ngnd.Registry("job", lambda: mail.send(1))).background().run())
    """
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=site.env) as process:
        try:
            site.wait_for_more(1, 2)
            database.restart()
            site.wait_for_more(0, 2)
            site.wait_for_more(1, 2)
        finally:
            process.kill()


def test_a_server_that_never_starts_its_schedule_is_not_healthy(tmp_path):
    write_examples(tmp_path)
    code = "import shop; assert shop.app.test_client().get('/health').status_code == 503"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=60)
