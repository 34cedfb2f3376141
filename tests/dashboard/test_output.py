"""A run's output in a browser: followed, coloured, searched and downloaded."""

import html
import json
import random
import re

import pytest
from playwright.sync_api import expect

from ngnd.core.terminal_text import without_colours
from ngnd.dashboard.output import row_html
from tests.support.browser import follow

WAIT = "until test -e {0}; do sleep 0.05; done"
SHOWN_LINES = (
    "[...document.querySelectorAll('#output pre')].flatMap(e => e.textContent.split('\\n'))"
)


@pytest.fixture
def start_job(tab, open_ui, project):
    """Starts a command, opens its run's page, and gives the dashboard's address."""

    def start(command, **fields):
        task = {"schedule": "@manual", "command": command, **fields}
        project.write("tasks/job.yaml", json.dumps(task))
        project.start()
        root = open_ui("--root", project.root)
        tab.goto(f"{root}runs/{project.ask('trigger', task='job')['run']}")
        return root

    return start


def wait_for_the_end(tab):
    expect(tab.locator("#status")).to_have_text("success")


def test_the_newest_lines_keep_coming_past_the_limit_and_the_gap_is_shown(tab, project, start_job):
    start_job(
        f"seq -f %090g 14000; echo one; {WAIT.format('go')}; echo two; {WAIT.format('never')}"
    )
    expect(tab.locator("#output pre").last).to_contain_text("one")
    project.write("go", "")
    expect(tab.locator("#output pre").last).to_have_text("two")
    expect(tab.locator("#output pre").last).to_be_in_viewport()
    expect(tab.locator("#status")).to_have_text("running")
    expect(tab.locator("#left-out")).to_contain_text("from the middle of this output was not kept")


def test_following_leaves_no_line_out_and_a_reader_keeps_their_place(tab, project, start_job):
    start_job(f"seq 1 200; {WAIT.format('go')}; seq 201 30000")
    output = tab.locator("#output")
    expect(output).to_contain_text("200")
    output.evaluate("element => element.scrollTop = 300")
    project.write("go", "")
    expect(output).to_contain_text("30000")
    wait_for_the_end(tab)
    assert tab.evaluate(SHOWN_LINES) == [str(number) for number in range(1, 30_001)]
    assert output.evaluate("element => element.scrollTop") == 300


def test_a_full_page_waits_for_its_reader_and_says_what_it_has_dropped(tab, project, start_job):
    command = f"seq 1 200; {WAIT.format('go')}; seq -f %0999g 201 1600; echo last"
    start_job(command, limits={"output": "8M"})
    output = tab.locator("#output")
    expect(output).to_contain_text("200")
    output.evaluate("element => element.scrollTop = 300")
    project.write("go", "")
    expect(tab.locator("#output-held")).to_be_visible()
    assert output.evaluate("element => element.scrollTop") == 300

    output.evaluate("element => element.scrollTop = element.scrollHeight")
    expect(tab.locator("#output pre").last).to_contain_text("last")
    first = int(tab.evaluate(SHOWN_LINES)[0])
    assert first > 1
    follow(tab, "Earlier output")
    assert int(tab.evaluate(SHOWN_LINES)[-1]) == first - 1


def test_colours_are_kept_and_a_search_sees_through_them(tab, start_job):
    root = start_job(r"printf '\033[1;31mERROR\033[0m: database is <b>locked</b>\n'")
    wait_for_the_end(tab)
    colour = "element => getComputedStyle(element).color"
    red = tab.locator("#output .ansi-red")
    expect(red).to_have_text("ERROR")
    assert red.evaluate(colour) != tab.locator("#output pre").evaluate(colour)
    phrase = tab.locator("#output pre").inner_text()
    assert phrase == "ERROR: database is <b>locked</b>"
    tab.goto(root + "logs")
    tab.get_by_label("Search").fill(phrase)
    tab.keyboard.press("Enter")
    expect(tab.locator("mark")).to_have_text([phrase])


def test_each_line_that_matches_is_a_hit_that_leads_to_that_line(tab, start_job):
    root = start_job("seq 8999 | sed -E 's/^8[1-9]00$/& Disk full/'")
    wait_for_the_end(tab)
    tab.goto(root + "logs?q=disk+full")
    expect(tab.locator("#total")).to_have_text("9 lines")
    hits = tab.locator('[data-rows] a[href*="#row"]').evaluate_all("all => all.map(a => a.href)")
    assert len(hits) == 9
    for number, hit in zip(range(8900, 8000, -100), hits, strict=True):
        tab.goto(hit)
        expect(tab.locator(":target")).to_have_text(f"{number} Disk full")
        expect(tab.locator(":target mark")).to_be_in_viewport()


def test_a_progress_bar_is_one_line_that_updates_and_other_codes_go(tab, project, start_job):
    link = r"\033]8;;http://shop.test\033\\report\033]8;;\033\\\033(B\033[m\n"
    start_job(
        f"printf '\\r10%%'; {WAIT.format('a')}; printf '\\r60%%'; {WAIT.format('b')};"
        f" printf '\\r100%%\\n'; printf '{link}'"
    )
    expect(tab.locator("#output pre")).to_have_text(["10%"])
    project.write("a", "")
    expect(tab.locator("#output pre")).to_have_text(["60%"])
    project.write("b", "")
    expect(tab.locator("#output")).to_contain_text("report")
    assert tab.evaluate(SHOWN_LINES) == ["100%", "report"]


def test_a_very_long_line_is_one_line_on_the_page_and_in_plain_text(tab, project, start_job):
    line = json.dumps(list(range(12_500)))
    project.write("line.json", line + "\n")
    start_job("cat line.json")
    wait_for_the_end(tab)
    tab.reload()
    assert tab.evaluate(SHOWN_LINES) == [line]
    follow(tab, "Plain text")
    assert tab.evaluate("document.body.textContent") == line + "\n"


def test_the_two_streams_are_shown_in_the_order_of_writing(tab, start_job):
    start_job("for n in 1 2 3; do echo out$n; sleep 0.1; echo err$n >&2; sleep 0.1; done")
    expect(tab.locator("#output")).to_contain_text("err3")
    assert tab.evaluate(SHOWN_LINES) == ["out1", "err1", "out2", "err2", "out3", "err3"]


@pytest.mark.parametrize("seed", range(20))
def test_colours_and_marks_never_change_the_text(seed):
    chance = random.Random(seed)
    parts = ["\x1b[31m", "\x1b[1;44m", "\x1b[0m", "\x1b[38;5;200m", "a", "B", "<i>", "&", "\n", "é"]
    styled = "".join(chance.choices(parts, k=80))
    plain = without_colours(styled)
    start, end = sorted(chance.choices(range(len(plain) + 1), k=2))
    drawn = row_html({"value": plain, "styled": styled}, "ab", ("here", (start, end)))
    assert html.unescape(re.sub(r"</?(span|mark)[^>]*>", "", drawn)) == plain
    marked = "".join(re.findall("<mark>(.*?)</mark>", drawn))
    assert marked == "aB" * plain.count("aB")
    before = drawn.partition('<span id="here">')[0]
    assert html.unescape(re.sub("<[^>]*>", "", before)) == plain[:start]
