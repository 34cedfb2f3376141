"""A Django project with `preload`, through a restart of PostgreSQL and a deploy.

With NGND_SOAK=1 it fires each minute, as a real one does.
"""

import json

from tests.support import SOAK, wait_for
from tests.support.postgres import PASSWORD, Postgres
from tests.support.tasks import write_task

TIMING, PERIOD_S = ("* * * * *", 60) if SOAK else ("*/2 * * * * *", 2)
WAIT_S = 60 + 3 * PERIOD_S
SETTINGS = """
SECRET_KEY = "not secret"
INSTALLED_APPS = ["shop"]
DATABASES = {{"default": {{"ENGINE": "django.db.backends.postgresql", "NAME": "postgres",
    "USER": "ngn", "PASSWORD": {password!r}, "HOST": "127.0.0.1", "PORT": {port}}}}}
"""
MODELS = """
from django.db import models

RELEASE = {release}

class Database(models.Model):
    datname = models.TextField(primary_key=True)

    class Meta:
        db_table = "pg_database"
"""
TASK = """
ngn = {fields!r}
from shop.models import RELEASE, Database

def task():
    return RELEASE, Database.objects.filter(datname="postgres").count(), hash("seed")
"""


def test_django_runs_through_a_database_restart_and_a_deploy(project):
    def deploy(release):
        settings = SETTINGS.format(password=PASSWORD, port=server.port)
        project.write(f"release{release}/shop/settings.py", settings)
        project.write(f"release{release}/shop/models.py", MODELS.format(release=release))
        project.write(f"release{release}/shop/setup.py", "import django\ndjango.setup()")
        (project.root / "next").symlink_to(f"release{release}")
        (project.root / "next").rename(project.root / "current")

    def wait_for_forked_run(release):
        """Its hash seed shows which template a run came from."""
        before = len(project.runs("job"))

        def last_two_alike():
            runs = project.runs("job")[before:]
            results = [json.loads(run["result"]) for run in runs if run["status"] == "success"]
            return len(results) > 1 and results[-1] == results[-2] and results[-1]

        result = wait_for(last_two_alike, "two runs from one template", WAIT_S)
        assert result[:2] == [release, 1]
        return result[2]

    with Postgres() as server:
        deploy(1)
        env = {"PYTHONPATH": f"{project.root}/current", "DJANGO_SETTINGS_MODULE": "shop.settings"}
        fields = {"preload": "shop.setup", "env": env}
        write_task(project, TASK.format(fields=fields), timing=TIMING)
        project.start()
        first_template = wait_for_forked_run(1)
        server.stop()
        failed = wait_for(lambda: project.runs("job", "failure"), "a failed run", WAIT_S)
        assert failed[0]["detail"].startswith("OperationalError")
        server.start()
        wait_for_forked_run(1)
        deploy(2)
        assert wait_for_forked_run(2) != first_template
