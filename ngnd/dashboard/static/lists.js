// Searches, and the rows that are added to a list.
import { $, $$, fetchJson, fetchPage, parse } from "./page.js";

const cameBack = performance.getEntriesByType("navigation")[0]?.type === "back_forward";

// The rows are kept in the browser's history, so that Back finds the list as it was left.
function rememberRows() {
  history.replaceState({ results: $(".results").outerHTML, scrollY }, "");
}

function restoreRows() {
  if (!cameBack || !history.state?.results) return;
  $(".results").replaceWith($(".results", parse(history.state.results)));
  $("[data-more]")?.removeAttribute("aria-busy");
  scrollTo(0, history.state.scrollY);
}

async function loadMore(link) {
  if (link.ariaBusy) return;
  const wasFocused = document.activeElement === link;
  link.ariaBusy = "true";
  const loaded = await fetchPage(link.href);
  link.ariaBusy = null;
  $("#pagination .error").hidden = Boolean(loaded);
  if (!loaded) return;
  $("[data-rows]").append(...$("[data-rows]", loaded.page).children);
  $("#pagination").replaceChildren(...$("#pagination", loaded.page).children);
  if (!$("[data-more]")) showTotal();
  if (wasFocused) $("[data-more]")?.focus({ preventScroll: true });
  rememberRows();
}

// Once every row is on the page, their number is known.
function showTotal() {
  const total = $("#total"), count = $("[data-rows]").childElementCount;
  if (total) total.textContent = `${count.toLocaleString("en")} ${total.dataset.noun}${count === 1 ? "" : "s"}`;
}

async function offerKeys(input) {
  const typed = input.value;
  const keys = await fetchJson(`${input.dataset.keysAddress}?${new URLSearchParams({ task: typed })}`);
  if (keys && typed === input.value) input.list.replaceChildren(...keys.map((key) => new Option(key)));
}

export function startLists() {
  // A browser that goes Back restores what was typed last, though the rows are of an older search.
  addEventListener("pageshow", (event) => {
    if (cameBack || event.persisted) $$("form[role=search]").forEach((form) => form.reset());
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, textarea, select") || !$("[type=search]")) return;
    event.preventDefault();
    $("[type=search]").focus();
  });
  if (!$(".results")) return;

  restoreRows();
  rememberRows();
  $("[data-keys-address]")?.addEventListener("input", (event) => offerKeys(event.target));
  addEventListener("click", (event) => {
    const more = event.target.closest("[data-more]");
    if (more && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      loadMore(more);
    } else if (event.target.closest("a")) {
      rememberRows();
    }
  });
  if ($("[data-auto-load]")) loadMore($("[data-auto-load]"));
}
