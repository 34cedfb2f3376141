"""`ngn check` on the service's own host, and under Ansible."""

import json
import re

import pytest

from tests.support import SOAK, testbed
from tests.support.images import CHECKOUT
from tests.support.service import Service


def test_what_the_host_denies_to_every_run_is_an_error(box):
    box.define("greedy", command="true", limits={"open_files": 1048576})
    box.define("modest", command="true", limits={"open_files": 4096})
    box.define("boxed", command="true", sandbox="strict")
    assert box.trigger("greedy")["status"] == "failure"
    assert [error["key"] for error in box.ngn("check")["errors"]] == ["greedy"]

    without_namespaces = "systemd-run -q --pipe -p 'RestrictNamespaces=~user' ngn check --json"
    errors = json.loads(box.run(without_namespaces).stdout)["errors"]
    [message] = [error["message"] for error in errors if error["key"] == "boxed"]
    assert "allow unprivileged user namespaces" in message


def test_an_older_name_of_a_time_zone_works(box):
    box.define("job", command="true", schedule="0 9 * * *", timezone="US/Eastern")
    assert box.trigger("job")["status"] == "success"
    fires = box.sh("ngn next job --after 2031-07-01T00:00Z --count 1")
    assert "2031-07-01T09:00:00-04:00" in fires


@pytest.fixture
def ansible_host(boot, deb, suite):
    if suite != "bookworm" and not SOAK:
        pytest.skip("one release of Ansible is enough, but for a soak")
    host = boot(testbed.Box, suite, [deb, "ansible-core"])
    yield Service(host)
    host.down()


def test_ansible_installs_only_what_is_valid(ansible_host):
    host = ansible_host
    manual = (CHECKOUT / "man/ngn-howto.7.md").read_text()
    [playbook] = re.findall(r"```text\n(- hosts:.*?)```", manual, re.DOTALL)
    host.write("/root/site/site.yaml", playbook)
    good_settings = "channels: {ops: {command: cat}}\n"
    good_task = 'schedule: "@daily"\ncommand: "true"\nnotify: {to: ops}\n'

    def deploy(settings, task):
        host.write("/root/site/files/ngn.yaml", settings)
        host.write("/root/site/files/backup.yaml", task)
        done = host.run("cd /root/site && ansible-playbook -i localhost, -c local site.yaml")
        installed = host.sh("cat /etc/ngn.yaml /etc/ngn.d/backup.yaml") + "\n"
        assert installed == good_settings + good_task, done.stdout + done.stderr
        return done

    assert deploy(good_settings, good_task).returncode == 0
    host.wait(lambda: [task["key"] for task in host.ngn("list")] == ["backup"], "the new task")
    assert [event["action"] for event in host.ngn("events", "backup")] == ["added"]
    refused = deploy(good_settings, good_task + "timout: 1h\n")
    assert refused.returncode != 0 and "did you mean timeout?" in refused.stdout
    refused = deploy(good_settings + "max_running: lots\n", good_task)
    assert refused.returncode != 0 and "max_running: must be a whole number" in refused.stdout
