// Every page works without this script. It keeps pages fresh, and follows output.
"use strict";

const REFRESH_MS = 5000, FOLLOW_MS = 700, MAX_FOLLOWED_ROWS = 2000;
const $ = (selector, within = document) => within.querySelector(selector);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";

// Resolves to null, and says so on the page, if the server cannot give it.
async function fetchPage(url, options) {
  const response = await fetch(url, options).catch(() => null);
  const text = response?.ok && await response.text().catch(() => null);
  $("#stale").hidden = Boolean(text);
  return text ? { url: response.url, page: new DOMParser().parseFromString(text, "text/html") } : null;
}

// Replacing a part would close its menu, or take away a selection or an unfinished click.
function isBeingUsed(part) {
  const selection = getSelection();
  return $("details[open], :active, button:disabled", part)
    || (!selection.isCollapsed && selection.containsNode(part, true));
}

function replaceKeepingFocus(part, fresh) {
  const focusable = (root) => [...root.querySelectorAll("a:not([tabindex]), button, summary, [tabindex='0']")];
  const focused = document.activeElement;
  const identity = (element) => element.getAttribute("href") ?? element.closest("form")?.outerHTML ?? element.tagName;
  const counterpart = part.contains(focused) && focusable(fresh).find((element) => identity(element) === identity(focused));
  part.replaceWith(fresh);
  if (counterpart) counterpart.focus({ preventScroll: true });
}

async function refresh({ force = false, also = [] } = {}) {
  const address = location.href;
  const loaded = await fetchPage(address);
  if (!loaded || address !== location.href) return;
  document.title = loaded.page.title;
  document.body.toggleAttribute("data-refresh", loaded.page.body.hasAttribute("data-refresh"));
  for (const part of [...document.querySelectorAll("[data-refreshed]"), ...also]) {
    const fresh = loaded.page.getElementById(part.id);
    if (fresh && !fresh.isEqualNode(part) && (force || !isBeingUsed(part))) replaceKeepingFocus(part, fresh);
  }
}

async function refreshPeriodically() {
  for (;;) {
    await sleep(REFRESH_MS);
    if (!document.hidden && document.body.hasAttribute("data-refresh")) await refresh();
  }
}

async function followOutput() {
  const output = $("#output");
  if (!output) return;
  if (!/[?&](after|at)=/.test(location.search)) output.scrollTop = output.scrollHeight;
  while (output.isConnected && output.dataset.next) {
    await sleep(FOLLOW_MS);
    const loaded = !document.hidden && await fetchPage(output.dataset.next);
    if (!loaded || !output.isConnected) continue;
    const fresh = $("#output", loaded.page);
    const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 30;
    $(".empty", output).replaceWith(...fresh.children);
    if (atEnd) output.scrollTop = output.scrollHeight;
    output.dataset.next = fresh.dataset.next ?? "";
    if (output.childElementCount > MAX_FOLLOWED_ROWS) {
      await refresh({ force: true, also: [$("#output-card")] });  // back to just the tail
      if (!output.isConnected) return followOutput();
    } else if (fresh.dataset.status !== output.dataset.status) {
      output.dataset.status = fresh.dataset.status;
      await refresh({ force: true });
    }
  }
}

async function loadMore(link) {
  if (link.ariaBusy) return;
  const focused = document.activeElement === link;
  link.ariaBusy = "true";
  link.textContent = "Looking…";
  const loaded = await fetchPage(link.href);
  if (!loaded) return;
  $("[data-rows]").append(...$("[data-rows]", loaded.page).children);
  $("#pagination").replaceChildren(...$("#pagination", loaded.page).children);
  if (focused) $("[data-more]")?.focus({ preventScroll: true });
}

// The editor's Run and Kill are sent by script, so that it keeps its caret and its undo history.
async function submitInPlace(form) {
  const loaded = await fetchPage(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
  $("button", form).disabled = false;
  if (!loaded) return refresh({ force: true });  // a kill is refused if the run has just ended
  history.replaceState(null, "", loaded.url);
  document.body.toggleAttribute("data-refresh", loaded.page.body.hasAttribute("data-refresh"));
  $("#editor-result").replaceWith($("#editor-result", loaded.page));
  followOutput();
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  const theme = next === system ? "" : next;  // empty means the system's
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
}

addEventListener("click", (event) => {
  const more = event.target.closest("[data-more]");
  if (more && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    loadMore(more);
  }
  if (event.target.closest("#theme")) switchTheme();
  if (!event.target.closest(".menu")) $(".menu[open]")?.removeAttribute("open");
});

addEventListener("submit", (event) => {
  const form = event.target, button = $("button", form);
  if (form.method !== "post") return;
  if (button.disabled || (form.dataset.confirm && !confirm(form.dataset.confirm))) return event.preventDefault();
  button.disabled = true;  // a double click must not start two runs
  if ($("#editor")) {
    event.preventDefault();
    submitInPlace(form);
  }
});

addEventListener("pageshow", () => {
  for (const button of document.querySelectorAll("button:disabled")) button.disabled = false;
});

let lastKey = "";
addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Enter" && (event.ctrlKey || event.metaKey) && target.matches("textarea")) {
    target.form.requestSubmit();
  } else if (key === "Tab" && target.name === "code" && !event.shiftKey && lastKey !== "Escape"
      && target.selectionStart === target.selectionEnd) {
    event.preventDefault();
    document.execCommand("insertText", false, "    ");  // unlike setRangeText, this can be undone
  } else if (key === "/" && !target.matches("input, textarea, select") && $("[type=search]")) {
    event.preventDefault();
    $("[type=search]").focus();
  } else if (key === "Escape" && $(".menu[open]")) {
    $(".menu[open] summary").focus();
    $(".menu[open]").removeAttribute("open");
  }
  lastKey = key;
});

addEventListener("DOMContentLoaded", () => {
  const code = $("#editor textarea");
  if (code) {
    code.value = sessionStorage.getItem("draft") ?? code.value;
    code.addEventListener("input", () => sessionStorage.setItem("draft", code.value));
  }
  if ($("[data-auto-load]")) loadMore($("[data-auto-load]"));
  followOutput();
  refreshPeriodically();
});
