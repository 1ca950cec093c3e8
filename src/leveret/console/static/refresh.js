// Keeps a page up to date for as long as the server gives its <main> a data-refresh, in seconds.

import { $ } from "./api.js";

// In place, so that focus, typing, ticks and open folds survive. An element with another id is another thing.
function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const before = [...old.childNodes];
  const after = [...fresh.childNodes];
  after.forEach((child, at) => (before[at] ? patch(before[at], child) : old.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

export async function keepFresh() {
  for (let seconds; (seconds = Number($("main").dataset.refresh)); ) {
    await new Promise((resume) => setTimeout(resume, seconds * 1000));
    if (document.hidden) continue;
    try {
      const response = await fetch(location.href);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      patch($("main"), $("main", page));
      document.title = page.title;
      $("#offline").hidden = true;
    } catch {
      $("#offline").hidden = false;
    }
  }
}
