// What the pages' buttons do. Text from the bus only ever reaches the page through textContent.

import { $, post, submitting } from "./api.js";
import { keepFresh } from "./refresh.js";

const ticked = () => [...document.querySelectorAll("[name=ref]:checked")].map((box) => box.value);

function ask({ post: url, body, next, title, text, verb, signed, diff = [] }) {
  const dialog = $("#confirm");
  const form = $("form", dialog);
  form.reset();
  form.elements.who.value = localStorage.getItem("leveret-who") ?? "";
  $("#confirm-title").textContent = title;
  $("#confirm-text").textContent = text;
  $("#confirm-go").textContent = verb;
  $("#confirm-go").classList.toggle("danger", verb === "Discard");
  $("#confirm-signature").hidden = !signed;
  $("#confirm-diff").hidden = !diff.length;
  $("#confirm-diff").replaceChildren(...diff.filter((line) => !line.startsWith("@@")).map(diffLine));
  $(".error", form).hidden = true;
  form.onsubmit = (event) => {
    event.preventDefault();
    submitting(form, async () => {
      const { who, note } = Object.fromEntries(new FormData(form));
      localStorage.setItem("leveret-who", who);
      const job = await post(url, signed ? { ...body, who: who || null, note: note || null } : body);
      dialog.close();
      const target = new URL(next, location.href);
      target.searchParams.set("job", job.id);
      location.assign(target);
    });
  };
  dialog.showModal();
  if (signed) form.elements.note.focus();
}

function diffLine(line) {
  const span = document.createElement("span");
  span.textContent = line;
  span.className = { "+": "good", "-": "bad" }[line[0]] ?? "";
  return span;
}

function act(button) {
  const action = JSON.parse(button.dataset.action);
  if ("selected" in button.dataset) {
    const ids = ticked();
    action.body = { ids, limit: ids.length };
    action.title = action.title.replace("{count}", `${ids.length} dead letter${ids.length === 1 ? "" : "s"}`);
  }
  ask(action);
}

function toggleEditor() {
  const editor = $("#editor");
  editor.hidden = !editor.hidden;
  $("#reader").hidden = !editor.hidden;
  // Replay would send the body as it was.
  document.querySelectorAll("[data-action]").forEach((button) => (button.disabled = !editor.hidden));
  (editor.hidden ? $("[data-toggles-editor]") : editor.elements.body).focus();
}

async function reviewEdit(editor) {
  const { letter, next } = editor.dataset;
  const body = { body: editor.elements.body.value };
  let answer;
  // A job in place of the lines means that the queue is being read.
  while (!(answer = await post(`${letter}/diff`, body)).lines) await new Promise((resume) => setTimeout(resume, 300));
  const text = "It goes back to the service under a new id. The original is kept for 30 days.";
  const title = "Replay this correction?";
  ask({ post: `${letter}/edit`, body, next, title, text, verb: "Replay", signed: true, diff: answer.lines });
}

async function copyLink(button) {
  try {
    await navigator.clipboard.writeText(location.href);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy link"), 2000);
  } catch {
    prompt("Copy this link", location.href); // the clipboard needs HTTPS or localhost
  }
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  if (button.dataset.action) act(button);
  else if ("togglesEditor" in button.dataset) toggleEditor();
  else if (button.id === "copy-link") copyLink(button);
  else if (button.id === "confirm-cancel") $("#confirm").close();
});

document.addEventListener("change", ({ target }) => {
  if (target.id === "pick-all") document.querySelectorAll("[name=ref]").forEach((box) => (box.checked = target.checked));
});

// Start would carry out the plan that is shown, and not the one that is being typed.
const holdStart = () => $("#plan [data-action]")?.setAttribute("disabled", "");
document.addEventListener("input", ({ target }) => target.form?.id === "plan-form" && holdStart());
if ([...document.querySelectorAll("#plan-form input")].some((field) => field.value !== field.defaultValue)) holdStart();

document.addEventListener("submit", (event) => {
  if (event.target.id !== "editor") return;
  event.preventDefault();
  submitting(event.target, () => reviewEdit(event.target));
});

document.addEventListener("keydown", (event) => {
  const search = $("[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input:not([type=checkbox]), textarea")) return;
  event.preventDefault();
  search.focus();
});

// The cookie has taken over, and the address can now be shared.
const address = new URL(location.href);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}
keepFresh();
