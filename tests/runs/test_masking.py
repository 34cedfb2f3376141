"""A secret is masked however it is encoded, coloured or cut up."""

import base64
import contextlib
import html
import json
import os
import random
import re
import shlex
import string
import subprocess
from urllib.parse import quote, quote_plus, urlencode
from xml.sax import saxutils

import pytest

from ngnd.supervisor.journal_output import JournalOutput
from ngnd.supervisor.mask import Masker
from tests.notify.receivers import Web
from tests.support import wait_for
from tests.support.logs import StoredLog, logged

PYTHON_ENCODERS = [
    *(str, quote, quote_plus, json.dumps, repr, ascii, shlex.quote, re.escape, html.escape),
    saxutils.quoteattr,
    lambda text: urlencode({"key": text}),
    lambda text: quote(quote(text, safe=""), safe=""),
    lambda text: re.sub("%..", lambda found: found[0].lower(), quote(text)),
    lambda text: json.dumps(text).replace("/", "\\/"),
    lambda text: json.dumps(text, ensure_ascii=False),
    lambda text: json.dumps(json.dumps(text)),
    lambda text: quote(json.dumps(text)),
    lambda text: repr(text.encode()),
    lambda text: repr([shlex.quote(text)]),
    lambda text: text.replace('"', '""'),
    lambda text: text.encode("unicode_escape").decode(),
    lambda text: html.escape(text).encode("ascii", "xmlcharrefreplace").decode(),
    lambda text: "".join(f"%{byte:02X}" for byte in text.encode()),
    lambda text: text.replace("\n", "\r\n"),
    lambda text: "".join(f"\x1b[3{at % 8}m{each}" for at, each in enumerate(text)),
    lambda text: f"50%\r{text[:5]}\x1b[01;31m\x1b[K{text[5:9]}\x1b[m\x1b[K{text[9:]}",
    lambda text: f"{text[:3]}x\b{text[3:7]}\x1b]8;;http://x\x07{text[7:]}",
    lambda text: text.encode().hex(),
    lambda text: base64.urlsafe_b64encode(f"user:{text}".encode()).decode(),
    lambda text: base64.encodebytes(f"{'-' * 46}{text}".encode()).decode(),
]
SHELL_ENCODERS = r"""
    printf '%q\n' "$TOKEN"; echo "${TOKEN@Q}"; declare -p TOKEN; (set -x; : "$TOKEN") 2>&1
    LC_ALL=C; printf '%q\n' "$TOKEN"; set | grep -a ^TOKEN=; /usr/bin/printf '%q\n' "$TOKEN"
    for pad in 50 51 52; do printf "%${pad}s%s" . "$TOKEN" | base64; done
"""


def random_secret(rng):
    """Three words that occur nowhere else, among characters that encoders change."""
    words = ["".join(rng.choices(string.ascii_letters, k=6)) for _ in range(3)]
    odd = [*string.punctuation, *" \t\né€😀", "%41", "\\n", "&amp;", "\\\\", "''"]
    secret = "".join("".join(rng.choices(odd, k=rng.randint(0, 4))) + word for word in words)
    return secret + rng.choice(["", *string.punctuation]), words


def encoded_by_python(secret):
    return "".join(f"<{encode(secret)}>\n" for encode in PYTHON_ENCODERS).encode()


def encoded_by_the_shell(secret):
    environment = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "TOKEN": secret}
    argv = ["bash", "-c", SHELL_ENCODERS]
    return subprocess.run(argv, env=environment, capture_output=True, check=True).stdout


def assert_no_trace(text, secret, words):
    text = re.sub(r"\x1b\[[0-9;]*m|\n", "", text)
    data = secret.encode()
    traces = [*words, *(word.encode().hex() for word in words)]
    traces += ["".join(f"%{byte:02X}" for byte in word.encode()) for word in words]
    traces += [base64.b64encode(data[at : at + 6]).decode() for at in range(len(data) - 5)]
    assert not [trace for trace in traces if trace in text], secret


@pytest.mark.parametrize("seed", range(400 if os.environ.get("NGND_SOAK") else 25))
def test_no_encoder_lets_a_secret_into_the_history_the_journal_or_an_alert(seed):
    rng = random.Random(seed)
    secret, words = random_secret(rng)
    data = encoded_by_python(secret) + encoded_by_the_shell(secret)
    journal, entries = JournalOutput(b""), []
    journal.add_entry = lambda stream, status, line: entries.append(line.decode())
    with contextlib.closing(StoredLog(rng.choice([500, 1 << 20]), [secret], journal)) as stored:
        stored.print(data, rng, rng.choice([(1, 3, 9), (50, 4000)]), flush_chance=0.1)
        alert = stored.finish()
        # Also the rows that were stored for a while, and then replaced.
        sent = [each.get(name, "") for name in ("value", "styled") for each in stored.records]
    for text in (alert, "\n".join(sent), "\n".join(entries)):
        assert "***" in text
        assert_no_trace(text, secret, words)


@pytest.mark.parametrize("seed", range(6))
def test_a_secret_is_masked_wherever_a_long_line_or_the_limit_cuts_it(seed):
    rng = random.Random(seed)
    secret, words = random_secret(rng)
    forms = [secret, quote(secret), json.dumps(secret), f"{secret[:4]}\x1b[1m{secret[4:]}"]
    data = "".join(rng.choice(forms) + "." * rng.randint(0, 9) for _ in range(2000)).encode()
    rows = logged(
        data, rng, secrets=[secret], limit=rng.choice([9000, 1 << 20]), sizes=(999, 30_000)
    )
    assert_no_trace("".join(row["value"] for row in rows), secret, words)


def test_the_short_lines_of_a_secret_are_masked_when_they_come_one_by_one():
    rows = logged(b"a\nroot\npw\nroot\nb\n", random.Random(0), secrets=["root\npw"], sizes=(1,))
    assert [row["value"] for row in rows] == ["a", "***", "root", "b"]


def test_a_long_key_is_masked_whole_and_line_by_line():
    rng = random.Random(0)
    key = (
        f"-----BEGIN KEY-----\n{base64.encodebytes(rng.randbytes(2400)).decode()}-----END KEY-----"
    )
    masker = Masker([key])
    assert set(masker.mask_text(json.dumps(key).replace("/", "\\/"))) == set('"*')
    assert masker.mask_text(f"bad line: {quote(key.split()[7], safe='')}") == "bad line: ***"


def test_overlapping_secrets_leave_no_part_and_other_text_is_untouched():
    masker = Masker(["abcdefgh", "efghijkl", "\\" * 60 + "x"])
    assert masker.mask_text("<abcdefghijkl>") == "<***>"
    innocent = "abcdefg h %41 \x1b[1m\r" + "\\" * 3000
    assert masker.mask_text(innocent) == innocent
    assert masker.clean_output(b"\x1b[1mok\n\x1b[1mabcd\x1b[0mefgh\n") == b"\x1b[1mok\n***\n"


@pytest.mark.parametrize("line", [b"copied one more record\n", b"no line end ", b"50%\r"])
def test_what_a_flood_drops_is_never_searched_for_secrets(line, monkeypatch):
    searched = []
    spans = Masker._spans
    monkeypatch.setattr(
        Masker, "_spans", lambda self, text: searched.append(len(text)) or spans(self, text)
    )
    chunk = line * (65_000 // len(line))
    with contextlib.closing(StoredLog(100_000, ["p@ss/word-1"])) as stored:
        for _ in range(300):
            stored.stdout.feed(chunk)
        stored.finish()
    assert 0 < sum(searched) < 300 * len(chunk) / 20


def test_a_real_run_leaves_no_secret_in_the_history_or_an_alert(project):
    secret, words = random_secret(random.Random(1))
    project.write("token", secret)
    (project.root / "encoded").write_bytes(encoded_by_python(secret))
    project.write("job.sh", SHELL_ENCODERS + "dd if=encoded bs=7 status=none >&2; exit 1")
    project.write(
        "tasks/long.py",
        f"""
        import urllib.parse
        timing = "@manual"
        ngn = {{"secrets": {{"TOKEN": "{project.root}/token"}}, "limits": {{"output": "8M"}}}}
        def task(ctx):
            ctx.log.info(urllib.parse.quote(open("{project.root}/token").read()) * 8000)
        """,
    )
    with contextlib.closing(Web()) as web:
        web.up()
        project.configure(f"channels: {{chat: {{webhook: '{web.url}'}}}}")
        project.write(
            "tasks/job.yaml",
            f"""
            schedule: "@manual"
            command: bash job.sh
            secrets: {{TOKEN: {project.root}/token}}
            notify: {{to: chat, output: true}}
            """,
        )
        project.start()
        run = project.trigger("job")
        alert = wait_for(lambda: web.alerts, "the alert")[0]["output"]
    assert project.logs(project.trigger("long")["id"])[0].startswith("******")
    rows = project.rows("SELECT value || ifnull(styled, '') AS text FROM logs ORDER BY id")
    assert "\n".join(project.logs(run["id"])).count("***") > len(PYTHON_ENCODERS)
    assert "***" in alert
    assert_no_trace(alert + "".join(row["text"] for row in rows), secret, words)
