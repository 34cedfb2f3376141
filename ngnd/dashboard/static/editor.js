// The live editor: line numbers, indentation, and running code without leaving the page.
import { followOutput } from "./output.js";
import { $, fetchJson, fetchPage, postOptions, reportUpdate } from "./page.js";
import { refresh } from "./refresh.js";

const INDENT = "    ";

// Unlike setRangeText, this can be undone.
const insert = (text) => document.execCommand(text ? "insertText" : "delete", false, text);
const lineStart = (text, position) => text.slice(0, position).lastIndexOf("\n") + 1;

function numberLines(code) {
  const numbers = $("#line-numbers");
  numbers.textContent = code.value.split("\n").map((_, index) => index + 1).join("\n");
  numbers.scrollTop = code.scrollTop;
}

function breakLine(code) {
  const line = code.value.slice(lineStart(code.value, code.selectionStart), code.selectionStart);
  const opensBlock = /[:([{]\s*$/.test(line);
  insert(`\n${line.match(/^[ \t]*/)[0]}${opensBlock ? INDENT : ""}`);
}

function shiftLines(code, outwards) {
  const { value, selectionStart, selectionEnd } = code;
  const hasSelection = selectionEnd > selectionStart;
  if (!hasSelection && !outwards) return insert(INDENT);
  const start = lineStart(value, selectionStart);
  const end = `${value}\n`.indexOf("\n", hasSelection ? selectionEnd - 1 : selectionEnd);
  const lines = value.slice(start, end);
  const shifted = outwards ? lines.replace(/^( {1,4}|\t)/gm, "") : lines.replace(/^(?=.)/gm, INDENT);
  if (shifted === lines) return;
  code.setSelectionRange(start, end);
  insert(shifted);
  const caret = Math.max(start, selectionStart + shifted.length - lines.length);
  code.setSelectionRange(...hasSelection ? [start, start + shifted.length] : [caret, caret]);
}

async function run(form) {
  const loaded = await fetchPage(form.action, postOptions(form));
  $("button", form).disabled = false;
  reportUpdate("parts", Boolean(loaded));
  if (!loaded) return;
  history.replaceState(null, "", loaded.url);
  $("#editor-result").replaceWith($("#editor-result", loaded.page));
  followOutput();
}

// Its answer is not shown, since a newer run may be on the page by then.
async function kill(form) {
  await fetchJson(form.action, postOptions(form));
  $("button", form).disabled = false;
  refresh();
}

export function startEditor() {
  const code = $("#editor textarea");
  if (!code) return;
  code.value = sessionStorage.getItem("draft") ?? code.value;
  numberLines(code);
  code.addEventListener("scroll", () => { $("#line-numbers").scrollTop = code.scrollTop; });
  code.addEventListener("input", () => {
    sessionStorage.setItem("draft", code.value);
    numberLines(code);
  });

  let mayLeave = false;  // after Esc, Tab moves on as it does elsewhere
  code.addEventListener("keydown", (event) => {
    if (event.key === "Tab" && !mayLeave) {
      event.preventDefault();
      shiftLines(code, event.shiftKey);
    } else if (event.key === "Enter" && !(event.ctrlKey || event.metaKey || event.isComposing)) {
      event.preventDefault();
      breakLine(code);
    }
    if (event.key !== "Shift") mayLeave = event.key === "Escape";
  });

  // Sent by script, so that the editor keeps its caret and its undo history.
  addEventListener("submit", (event) => {
    if (event.defaultPrevented) return;
    event.preventDefault();
    if (event.target.id === "editor") run(event.target);
    else kill(event.target);
  });
}
