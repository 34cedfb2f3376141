"""`ngn queue`, imports and `--inline` under the installed service, where tasks are not root."""

TASK = """
timing = "@manual"
ngn = %r

def task(ctx):
    queue = ctx.queue("mail")
    queue.add({"key": "a"})
    queue.work(lambda job, handle: handle.give_up("bounced"))
    return ctx.sqlite.path
"""


def test_a_queue_is_opened_only_with_its_tasks_rights(box):
    for key, fields in {"plain": {}, "boxed": {"user": "nobody", "sandbox": "strict"}}.items():
        box.write(f"/etc/ngn.d/{key}.py", TASK % fields)
        box.sh("ngn reload")
        run = box.trigger(key)
        assert run["status"] == "success", box.logs(run)
        (job,) = box.ngn("queue", "show", "mail", "--task", key)
        assert job["last_error"] == "bounced"

        # A link to a database of root's gains the task nothing.
        path = run["result"].strip('"')
        box.sh(f"install -m 600 {path} /srv/test/roots.db; mv {path} {path}.real")
        box.sh(f"ln -s /srv/test/roots.db {path}")
        assert "cannot use queue" in box.sh(f"! ngn queue retry mail --task {key} 2>&1")
        box.sh(f"mv {path}.real {path}")
        assert "1 dead job in queue mail" in box.sh("! ngn status")
        assert box.ngn("queue", "retry", "mail", "--task", key)["changed"] == 1
    box.sh("ngn status")
    assert "/var/lib/ngn-data/nobody/boxed.db" in box.sh("ngn run:once boxed --inline 2>&1")
    assert "ngn-queues(7)" in box.sh("ngn help queues")


def test_a_helper_in_a_parent_folder_must_be_roots_too(box):
    box.sh("mkdir -p /etc/ngn.d/shop")
    box.write("/etc/ngn.d/_common.py", "VALUE = 7")
    code = 'from .. import _common\ntiming = "@manual"\ndef task(): return _common.VALUE'
    box.write("/etc/ngn.d/shop/job.py", code)
    box.sh("ngn reload")
    assert box.trigger("shop/job")["result"] == "7"
    box.sh("chown nobody /etc/ngn.d/_common.py")
    assert "is refused" in box.trigger("shop/job")["detail"]
