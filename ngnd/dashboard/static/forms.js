// Actions, and the menus that hold their forms.
import { $, $$, fetchJson, postOptions } from "./page.js";

const NO_ANSWER = { error: "ngn ui did not answer, so this may not have been done" };

function showRefusal(form, { error, field }) {
  const input = field && form.elements[field], message = $(".refusal", form);
  for (const each of form.elements) each.ariaInvalid = each === input ? "true" : null;
  message.textContent = error;
  message.hidden = false;
  if (input) {
    input.closest("label").after(message);
    input.focus();
  } else {
    $("button", form).before(message);
  }
}

async function submitMenuForm(form) {
  const answer = await fetchJson(form.action, postOptions(form)) ?? NO_ANSWER;
  if (answer.error) {
    $("button", form).disabled = false;
    showRefusal(form, answer);
  } else if (answer.location === location.href.split("#")[0]) {
    location.reload();
  } else {
    location.assign(answer.location);
  }
}

function onSubmit(event) {
  const form = event.target, button = $("button", form);
  if (form.method !== "post") return;
  if (button.disabled || (form.dataset.confirm && !confirm(form.dataset.confirm))) return event.preventDefault();
  button.disabled = true;
  if (form.closest(".menu")) {
    event.preventDefault();
    submitMenuForm(form);
  }
}

function onClick(event) {
  // The first click of a double click can be answered before the second comes.
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
  for (const menu of $$(".menu[open]")) menu.open = menu.contains(event.target);
}

function onKeyDown(event) {
  const menu = $(".menu[open]");
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.target.matches("textarea")) {
    if (!event.repeat) event.target.form.requestSubmit();
  } else if (event.key === "Escape" && menu) {
    $("summary", menu).focus();
    menu.open = false;
  }
}

export function startForms() {
  addEventListener("submit", onSubmit);
  addEventListener("click", onClick);
  addEventListener("keydown", onKeyDown);
  addEventListener("toggle", (event) => {
    if (event.target.matches(".menu[open]")) $("form", event.target).scrollIntoView({ block: "nearest" });
  }, true);
  addEventListener("pageshow", () => {
    for (const button of $$("button:disabled")) button.disabled = false;
  });
}
