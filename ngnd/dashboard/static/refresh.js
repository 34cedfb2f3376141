// Keeps each `data-refreshed` part of the page current, or says why it is not.
import { $, $$, fetchPage, reportUpdate, sleep } from "./page.js";

const REFRESH_MS = 5000;
const STOPPING_REFRESH_MS = 1000;  // most jobs end at once when they are killed

let latestRequest = 0;

// Replacing a part would close its menu, or take away a selection or an unfinished click.
function isBeingUsed(part) {
  const selection = getSelection();
  return $("details[open], :active, button:disabled", part)
    || (!selection.isCollapsed && selection.containsNode(part, true));
}

function replaceKeepingPlace(part, fresh) {
  const focusable = (root) => $$("a:not([tabindex]), button, summary, [tabindex='0']", root);
  const identity = (element) => element.getAttribute("href") ?? element.closest("form")?.outerHTML ?? element.tagName;
  const focused = document.activeElement;
  const counterpart = part.contains(focused) && focusable(fresh).find((element) => identity(element) === identity(focused));
  const scrolled = $$(".scroll", part).map((element) => [element.scrollLeft, element.scrollTop]);
  part.replaceWith(fresh);
  $$(".scroll", fresh).forEach((element, index) => element.scrollTo(...scrolled[index] ?? [0, 0]));
  if (counterpart) counterpart.focus({ preventScroll: true });
}

// A page that is costly to make names a cheaper address, which has only the parts that change.
function sourceOfParts() {
  const { stateAddress } = document.body.dataset;
  if (!stateAddress) return location.href;
  const url = new URL(stateAddress, location.href);
  for (const row of $$("[data-open-run]")) url.searchParams.append("run", row.dataset.openRun);
  return url;
}

export async function refresh() {
  const address = location.href, request = ++latestRequest;
  const loaded = await fetchPage(sourceOfParts());
  if (request !== latestRequest || address !== location.href) return;
  reportUpdate("parts", Boolean(loaded));
  if (!loaded) return;
  if (!document.body.dataset.stateAddress) document.title = loaded.page.title;
  let isHeld = false;
  for (const part of $$("[data-refreshed]")) {
    const fresh = part.isConnected && loaded.page.getElementById(part.id);
    if (!fresh || fresh.isEqualNode(part)) continue;
    if (isBeingUsed(part)) isHeld = true;
    else replaceKeepingPlace(part, fresh);
  }
  $("#held").hidden = !isHeld;
}

function refreshOnceReleased() {
  if ($("#held").hidden || $$("[data-refreshed]").some(isBeingUsed)) return;
  $("#held").hidden = true;
  refresh();
}

export async function startRefreshing() {
  document.addEventListener("selectionchange", refreshOnceReleased);
  document.addEventListener("toggle", refreshOnceReleased, true);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  for (;;) {
    await sleep($(".state.stopping") ? STOPPING_REFRESH_MS : REFRESH_MS);
    if (!document.hidden) await refresh();
  }
}
