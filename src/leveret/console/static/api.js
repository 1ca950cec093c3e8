// Calls to the REST API, for the pages' forms and buttons.

export const $ = (selector, within = document) => within.querySelector(selector);

export async function post(url, body) {
  const headers = { "content-type": "application/json", "x-leveret-csrf": $("meta[name=csrf]").content };
  const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The console did not answer. Check whether this took effect before you try again.");
  });
  const answer = await response.json().catch(() => ({ detail: `the console answered ${response.status}` }));
  if (!response.ok) throw new Error(answer.detail[0].toUpperCase() + answer.detail.slice(1));
  return answer;
}

// Runs `work` for a form that was submitted: once at a time, and with its error shown in the form.
export async function submitting(form, work) {
  if (form.ariaBusy) return;
  const problem = $(".error", form);
  form.ariaBusy = problem.hidden = true;
  try {
    await work();
  } catch (error) {
    problem.textContent = error.message;
    problem.hidden = false;
  } finally {
    form.ariaBusy = null;
  }
}
