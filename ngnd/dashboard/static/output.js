// Follows the output of a run that has not ended.
import { $, $$, fetchPage, reportUpdate, sleep } from "./page.js";
import { refresh } from "./refresh.js";

const FOLLOW_MS = 700;
const MAX_ROWS = 3000, MAX_CHARS = 1_000_000;  // a longer page is slow to lay out
const END_MARGIN_PX = 30;

const rowsOf = (output) => $$(":scope > [data-seq]", output);
const isAtEnd = (output) => output.scrollHeight - output.scrollTop - output.clientHeight < END_MARGIN_PX;

// The oldest rows, without which the rest is within the limits.
function excessRows(output) {
  const rows = rowsOf(output);
  let first = rows.length, chars = 0;
  while (first > 0 && rows.length - first < MAX_ROWS && chars < MAX_CHARS) {
    chars += rows[--first].textContent.length;
  }
  return rows.slice(0, first);
}

function dropExcessRows(output) {
  const excess = excessRows(output);
  if (!excess.length) return;
  for (const row of excess) row.remove();
  const link = $(".earlier a", output), url = new URL(link.href);
  url.searchParams.set("before", rowsOf(output)[0].dataset.seq);
  link.href = url;
  $(".earlier", output).hidden = false;
}

function addRows(output, rows) {
  // An unfinished line, such as a progress bar, stands only until its stream has another row.
  for (const unfinished of $$("[data-provisional]", output)) {
    if (rows.some((row) => row.dataset.stream === unfinished.dataset.stream)) unfinished.remove();
  }
  $(".empty", output).before(...rows);
}

export async function followOutput() {
  const output = $("#output");
  reportUpdate("output", true);
  if (!output) return;
  if (!/[?&](after|at)=/.test(location.search)) output.scrollTop = output.scrollHeight;
  let hasMore = false;
  while (output.isConnected && output.dataset.next) {
    await sleep(hasMore ? 0 : FOLLOW_MS);
    if (!output.isConnected) return;  // the editor has put another run in its place
    hasMore = false;
    // Rows are never taken from under a reader who has scrolled up, so a full page has to wait.
    const isHeld = !isAtEnd(output) && excessRows(output).length > 0;
    $("#output-held").hidden = !isHeld;
    if (isHeld || document.hidden) continue;
    const loaded = await fetchPage(output.dataset.next);
    if (!output.isConnected) return;
    reportUpdate("output", Boolean(loaded));
    if (!loaded) continue;
    const fresh = $("#output", loaded.page), wasAtEnd = isAtEnd(output);
    addRows(output, rowsOf(fresh));
    $(".empty", output).replaceWith($(".empty", fresh));
    if (wasAtEnd) {
      dropExcessRows(output);
      output.scrollTop = output.scrollHeight;
    }
    hasMore = "later" in fresh.dataset;
    output.dataset.next = fresh.dataset.next ?? "";
    if (fresh.dataset.status !== output.dataset.status) {
      output.dataset.status = fresh.dataset.status;
      await refresh();
    }
  }
}
