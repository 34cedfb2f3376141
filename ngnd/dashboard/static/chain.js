// A chain can be larger than its card, so it starts scrolled to the run that the page is about.
import { $ } from "./page.js";

export function centreChain() {
  const node = $(".chain [aria-current]");
  if (!node) return;
  // Not scrollIntoView, which would move the page too.
  const frame = node.closest(".scroll");
  const inner = node.getBoundingClientRect(), outer = frame.getBoundingClientRect();
  frame.scrollBy(
    inner.left - outer.left - (outer.width - inner.width) / 2,
    inner.top - outer.top - (outer.height - inner.height) / 2,
  );
}
