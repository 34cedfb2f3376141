"""The installed command, for users who are not root."""

import json


def test_adm_may_read_and_others_are_told_how(box):
    def ngn(user, arguments):
        return box.run(f"cd / && setpriv --reuid nobody --regid nogroup {user} ngn {arguments}")

    adm, other = "--groups adm", "--clear-groups"
    box.define("backup", command="echo no space left >&2; test -e /srv/test/fixed")
    box.sh(
        "sqlite3 -cmd '.timeout 30000' /var/lib/ngn/definitions.sqlite",
        stdin="INSERT INTO task_definitions (key, expression, target)"
        """ VALUES ('row', '0 0 1 1 *', '{"type": "file", "path": "/bin/true"}')""",
    )
    box.trigger("backup")
    status = ngn(adm, "status")
    assert status.returncode == 1
    assert "Scheduler running" in status.stdout
    assert "no space left" in status.stdout
    assert "sudo" in ngn(adm, "trigger backup").stderr
    assert "join the group adm" in ngn(other, "runs").stderr
    box.sh("touch /srv/test/fixed && ngn trigger backup --wait")
    assert ngn(adm, "status").returncode == 0

    box.sh("systemctl stop ngnd")
    status = ngn(adm, "status")
    assert status.returncode == 1
    assert "sudo systemctl start ngnd" in status.stderr
    assert ngn(adm, "logs backup").stdout == "no space left\n"
    assert [task["key"] for task in json.loads(ngn(adm, "list --json").stdout)] == ["backup", "row"]
    for arguments in ("runs --limit 1 backup", "show backup", "explain row", "next row", "check"):
        assert ngn(adm, arguments).returncode == 0, arguments


def test_adm_is_told_that_alerts_do_not_get_through(box):
    box.write("/etc/ngn.yaml", "channels: {pager: {command: exit 1}}\n")
    box.define("job", command="false", notify={"to": "pager"})
    box.trigger("job")
    status = "cd / && setpriv --reuid nobody --regid nogroup --groups adm ngn status"
    box.wait_until(f"{status} | grep 'alerts to pager are not getting through'")
