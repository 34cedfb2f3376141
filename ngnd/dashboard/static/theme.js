// Not a module, so that it runs before the page is first painted.
"use strict";

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";

addEventListener("click", (event) => {
  if (!event.target.closest("#theme")) return;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  const theme = next === system ? "" : next;  // empty means the system's
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
});
