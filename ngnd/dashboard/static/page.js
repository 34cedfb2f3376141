// Finding elements, and asking the server.

const READ_TIMEOUT_MS = 20_000;

export const $ = (selector, within = document) => within.querySelector(selector);
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const parse = (html) => new DOMParser().parseFromString(html, "text/html");

// These resolve to null if the server does not give what was asked for.
export async function fetchPage(url, options = { signal: AbortSignal.timeout(READ_TIMEOUT_MS) }) {
  const response = await fetch(url, options).catch(() => null);
  const text = response?.ok && await response.text().catch(() => null);
  return text ? { url: response.url, page: parse(text) } : null;
}

export async function fetchJson(url, options) {
  const headers = { Accept: "application/json" };
  const response = await fetch(url, { headers, ...options }).catch(() => null);
  return response?.ok ? response.json().catch(() => null) : null;
}

export function postOptions(form) {
  return { method: "POST", body: new URLSearchParams(new FormData(form)) };
}

const failing = new Set();

// The page says that it has stopped for as long as any of its repeated requests is failing.
export function reportUpdate(name, succeeded) {
  if (succeeded) failing.delete(name);
  else failing.add(name);
  $("#stale").hidden = failing.size === 0;
}
