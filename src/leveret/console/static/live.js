// The Live page.

import { $, post, submitting } from "./api.js";

const MOST_ROWS = 300;
const RETRY_MS = 3000;
const KINDS = { event: "good", command: "busy", result: "busy", log: "" };
const STATUSES = { error: "bad", EMERGENCY: "bad", ALERT: "bad", CRITICAL: "bad", ERROR: "bad", WARNING: "warn" };
const clock = new Intl.DateTimeFormat("en-GB", { hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 2 });

const feed = $("#feed");
let stream, retrying;
let held = null; // while paused, the rows that have come since

function setState(word, tone, note = "") {
  $("#live-state").textContent = word;
  $("#live-state").className = `tag dot ${tone}`;
  $("#live-note").textContent = note;
}

function add(row) {
  if (held) {
    held.push(row);
    if (held.length > MOST_ROWS) held.shift();
    return;
  }
  feed.prepend(row);
  if (feed.childElementCount > MOST_ROWS) feed.lastElementChild.remove();
}

function addGap(text) {
  add(Object.assign(document.createElement("li"), { className: "gap", textContent: text }));
}

function addMessage(seen) {
  const row = $("#passing").content.firstElementChild.cloneNode(true);
  $("time", row).textContent = clock.format(seen.time * 1000);
  $(".tag", row).textContent = seen.kind === "result" && seen.status === "error" ? "error" : seen.kind;
  $(".tag", row).className = `tag ${Object.hasOwn(STATUSES, seen.status) ? STATUSES[seen.status] : KINDS[seen.kind]}`;
  $("strong", row).textContent = seen.key;
  $("code", row).textContent = seen.text;
  const facts = [`key: ${seen.key}`, seen.id && `id: ${seen.id}`, `size: ${seen.size} bytes`, seen.details];
  $("pre", row).textContent = `${seen.text}\n\n${facts.filter(Boolean).join("\n")}`;
  $("a", row).href = `?${new URLSearchParams({ conversation: seen.conversation_id })}`;
  $("p", row).hidden = !seen.conversation_id;
  add(row);
}

function watch(isAgain = false) {
  stream = new EventSource($("#live").dataset.stream);
  const on = (name, handle) => stream.addEventListener(name, (event) => handle(event.data && JSON.parse(event.data)));
  const retry = (word, note) => {
    stream.close();
    setState(word, "bad", note);
    retrying = setTimeout(() => watch(true), RETRY_MS);
  };
  on("ready", () => {
    setState("Watching", "good");
    if (isAgain && feed.childElementCount) addGap("Connected again. What was published meanwhile is not shown.");
  });
  on("message", addMessage);
  on("skipped", (count) => addGap(`${count.toLocaleString("en")} more passed, too fast to show. Narrow the pattern.`));
  on("gap", addGap);
  on("problem", (problem) => retry(problem.title, problem.detail));
  on("error", () => retry("Not connected", "The console does not answer. Trying again."));
}

function pause(is) {
  const waiting = held ?? [];
  held = is ? waiting : null;
  if (!is) waiting.forEach(add);
  $("#live-pause").textContent = is ? "Resume" : "Pause";
}

$("#live-pause").onclick = () => pause(!held);
$("#live-clear").onclick = () => feed.replaceChildren();
// A row that someone is reading must not scroll away.
feed.addEventListener("toggle", ({ target }) => target.open && pause(true), true);

$("#publish")?.addEventListener("submit", (event) => {
  event.preventDefault();
  const [form, told] = [event.target, $("#published")];
  told.hidden = true;
  submitting(form, async () => {
    const { id, routed } = await post(form.dataset.post, Object.fromEntries(new FormData(form)));
    told.textContent = routed ? `Published with the id ${id}.` : "Published, but no service subscribes to that key.";
    told.hidden = false;
  });
});

// A browser opens six connections to a host at most, so forgotten Live tabs would hang every other page.
document.addEventListener("visibilitychange", () => {
  clearTimeout(retrying);
  stream?.close();
  if (!document.hidden) watch(true);
});

if (!document.hidden) watch();
