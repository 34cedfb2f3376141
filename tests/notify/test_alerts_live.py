"""Alerts from a real scheduler to real servers."""

import time

from tests.support import wait_for


def configure(project, web, mailbox):
    project.configure(f"""
        channels:
          chat: {{webhook: "{web.url}/hunter2"}}
          mail: {{mail: ops@example.com, smtp: "{mailbox.url}"}}
    """)


def test_fifty_failures_and_a_success_give_one_alert_and_one_recovery(project, web, mailbox):
    configure(project, web, mailbox)
    project.write("token", "swordfish")
    project.write(
        "tasks/job.yaml",
        f"""
        schedule: "@manual"
        command: echo "no luck with $TOKEN"; test -e fixed
        secrets: {{TOKEN: {project.root}/token}}
        notify: {{to: [chat, mail]}}
        """,
    )
    project.start()
    first = project.trigger("job")
    wait_for(lambda: len(project.ask("status")["troubles"]) == 2, "both channels to be missed")
    assert "hunter2" not in project.ngn("status").stdout
    for number in range(49):
        assert project.trigger("job")["status"] == "failure"
        if number in (10, 20):
            project.kill() if number == 10 else project.stop()
            project.start()
        if number == 30:
            mailbox.up()
    project.write("fixed", "")
    assert project.trigger("job")["status"] == "success"
    wait_for(lambda: mailbox.events == ["failure", "recovery"], "mail, while chat is down", 90)
    project.stop()
    web.up()
    project.start()
    wait_for(lambda: web.events == ["failure", "recovery"], "the webhook")
    wait_for(lambda: not project.ask("status")["troubles"], "the health errors to clear")
    project.stop()
    assert web.events == mailbox.events == ["failure", "recovery"]

    alert = web.alerts[0]
    assert (alert["task"], alert["host"], alert["run_id"]) == ("job", first["host"], first["id"])
    assert alert["output"].startswith("no luck with ")
    assert "swordfish" not in str(web.alerts) + str(mailbox.messages[0])
    assert "no luck" in project.ngn(*alert["more"].split()[3:]).stdout
    assert "hunter2" not in project.log
    assert not any(b"hunter2" in file.read_bytes() for file in project.root.glob("ngn.sqlite*"))


def test_a_job_that_quietly_stops_succeeding_goes_stale(project, web, mailbox):
    configure(project, web.up(), mailbox.up())
    project.write(
        "tasks/job.yaml",
        """
        every: 1s
        condition: test -e wanted
        command: "true"
        notify: {to: [chat, mail], stale: 3s}
        """,
    )
    project.start()
    wait_for(lambda: web.events == mailbox.events == ["stale"], "the alert")
    project.stop()
    project.start()
    project.write("wanted", "")
    wait_for(lambda: web.events[:2] == mailbox.events[:2] == ["stale", "recovery"], "the recovery")


def test_rejections_overruns_output_and_pings(project, web, mailbox):
    configure(project, web.up(), mailbox.up())
    talker = f"schedule: '@manual'\ncommand: seq 5000\nping: {web.url}/ping\n"
    project.write("tasks/talker.yaml", talker + "notify: {to: mail, output: true}")
    project.start()
    project.trigger("talker")
    wait_for(lambda: mailbox.events == ["output"] and len(web.calls) == 2, "output and pings")
    assert [call.path.partition("?")[0] for call in web.calls] == ["/ping/start", "/ping"]
    body = mailbox.messages[0].get_content().replace("\r\n", "\n")
    assert "\n".join(map(str, range(1, 5001))) in body

    project.write("tasks/talker.yaml", talker + "timeout: 30")
    wait_for(lambda: mailbox.events == ["output", "rejected"], "the rejection")
    assert "talker.yaml:4: timeout" in mailbox.messages[1].get_content()

    slow = "{every: 1s, command: sleep 600, notify: {to: mail, overrun: true}}"
    project.write("tasks/slow.yaml", slow)
    wait_for(lambda: mailbox.events == ["output", "rejected", "overrun"], "the overrun")


def test_notify_test(project, web, mailbox):
    configure(project, web, mailbox.up())
    assert project.ngn("notify-test", "mail").returncode == 0
    assert mailbox.events == ["test"]
    down = project.ngn("notify-test", "chat")
    assert (down.returncode, down.stderr) == (
        1,
        "ngn: cannot deliver to chat: cannot connect: Connection refused\n",
    )
    mailbox.refusal = "550 over quota"
    assert "(550): over quota" in project.ngn("notify-test", "mail").stderr
    assert "use chat, mail" in project.ngn("notify-test", "chta").stderr


def test_a_reload_gives_up_on_a_failing_channel_that_nothing_names(project):
    project.configure("channels: {dead: {command: 'false'}, kept: {command: 'false'}}")
    task = "{schedule: '@manual', command: 'false', notify: {to: [%s]}}"
    project.write("tasks/job.yaml", task % "dead, kept")
    project.start().trigger("job")
    wait_for(lambda: len(project.ask("status")["troubles"]) == 2, "both channels to fail")
    project.write("tasks/job.yaml", task % "kept")
    project.configure("channels: {kept: {command: 'false'}}")
    project.ask("reload")
    wait_for(lambda: "alerts for dead" in project.log or "alert for dead" in project.log, "a drop")
    wait_for(lambda: len(project.ask("status")["troubles"]) == 1, "one health error to be left")
    assert "alerts to kept" in project.ask("status")["troubles"][0]


def test_a_held_lock_leaves_a_chain_behind_in_one_alert(project, web):
    project.configure(f"""
        channels: {{chat: {{webhook: "{web.up().url}"}}}}
        defaults: {{notify: {{to: chat, repeat: 4s}}, command: "true"}}
    """)
    holder = "command: until test -e release; do sleep 0.1; done"
    project.write(
        "tasks/all.yaml",
        f"""
        - {{key: holder, schedule: "@manual", exclusive: db, {holder}, notify: {{slow: 1s}}}}
        - {{key: backup, schedule: "@daily", exclusive: db}}
        - {{key: upload, after: backup}}
        - {{key: prune, after: upload}}
        """,
    )
    project.start().ngn("trigger", "holder")
    wait_for(lambda: web.events == ["slow"], "the slow run's alert")
    project.trigger("backup")
    wait_for(lambda: len(web.calls) >= 3, "the alert and its reminder")
    first, reminder = web.alerts[1:3]
    assert first["summary"] == "backup is behind (1 fire dropped)"
    assert 'lock "db" is held' in first["why"]
    assert "held up: upload, prune" in first["why"]
    assert reminder["summary"] == f"reminder: {first['summary']}"
    project.write("release", "")
    wait_for(lambda: project.runs("holder", "success"), "the lock to be free")
    project.trigger("backup")
    wait_for(lambda: project.runs("prune", "success") and "recovery" in web.events, "the recovery")
    project.stop()
    assert {alert["task"] for alert in web.alerts[1:]} == {"backup"}


def test_an_acknowledged_failure_gets_no_reminder_and_a_new_one_alerts(project, web):
    project.configure(f"channels: {{chat: {{webhook: '{web.up().url}'}}}}")
    task = "{schedule: '@manual', command: 'false', notify: {to: chat, repeat: %s}}"
    project.write("tasks/job.yaml", task % "1h")
    project.start().trigger("job")
    assert project.ngn("ack", "job").returncode == 0
    project.write("tasks/job.yaml", task % "1s")
    project.ask("reload")
    time.sleep(1.5)
    assert web.events == ["failure"]
    project.trigger("job")
    wait_for(lambda: len(web.calls) >= 3, "the new alert, and its reminder")
    assert [alert["summary"].startswith("reminder") for alert in web.alerts[1:3]] == [False, True]
