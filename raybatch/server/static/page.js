// Whatever comes from a user or a model is set as textContent, never as HTML.
const find = (selector, within = document) => within.querySelector(selector);
const PAGE = 20;
const SHOWN_ERRORS = 200;
const rows = new Map();
let wanted = PAGE;
let task = null;

async function call(method, path, body, headers = {}) {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(path, { method, body, headers: key ? { ...headers, "X-API-Key": key } : headers });
  if (reply.status === 401) {
    task = null;
    sessionStorage.removeItem("key");
    find("#sign-in").hidden = false;
    find("main").hidden = true;
    throw new Error(key ? "That key is wrong." : "");
  }
  if (!reply.ok) {
    const problem = await reply.json().catch(() => null);
    throw new Error(problem?.error?.message ?? `The server answered ${reply.status}.`);
  }
  return reply;
}

const json = async (...request) => (await call(...request)).json();

function say(message) {
  find("#problem").textContent = message;
  find("#problem").hidden = !message;
}

async function attempt(button, work) {
  button.disabled = true;
  say("");
  try {
    await work();
    await refresh();
  } catch (error) {
    say(error.message);
  }
  button.disabled = false;
}

async function save(fileId, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await (await call("GET", `v1/files/${fileId}/content`)).blob());
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

async function showErrors(batch) {
  const messages = (batch.errors?.data ?? []).map((error) => error.message);
  if (batch.error_file_id) {
    const start = await call("GET", `v1/files/${batch.error_file_id}/content`, null, { Range: "bytes=0-999999" });
    const lines = (await start.text()).split("\n").slice(0, -1).slice(0, SHOWN_ERRORS).map((line) => JSON.parse(line));
    messages.push(...lines.map((line) => `${line.custom_id ?? "(no custom_id)"}: ${line.error.message}`));
    const more = batch.request_counts.failed - lines.length;
    if (more > 0) messages.push(`Download the errors for the other ${more.toLocaleString()}.`);
  }
  const items = messages.map((textContent) => Object.assign(document.createElement("li"), { textContent }));
  find("#errors ul").replaceChildren(...items);
  find("#errors").showModal();
}

const isOpen = (batch) => ["validating", "in_progress"].includes(batch.status);
const post = (verb) => (batch) => call("POST", `v1/batches/${batch.id}/${verb}`);
// Each action's button: when it is shown, and what it does.
const actions = {
  pause: [(batch) => isOpen(batch) && !batch.paused, post("pause")],
  resume: [(batch) => isOpen(batch) && batch.paused, post("resume")],
  cancel: [isOpen, (batch) => confirm("Cancel this batch? Its answers so far are kept.") && post("cancel")(batch)],
  download: [(batch) => batch.output_file_id, (batch) => save(batch.output_file_id, `${batch.id}_output.jsonl`)],
  errors: [(batch) => batch.error_file_id || batch.errors, showErrors],
  downloadErrors: [(batch) => batch.error_file_id, (batch) => save(batch.error_file_id, `${batch.id}_error.jsonl`)],
  delete: [() => true, (batch) => confirm("Delete this batch and its results?") && call("DELETE", `v1/batches/${batch.id}`)],
};

function rowOf(batch) {
  if (!rows.has(batch.id)) rows.set(batch.id, find("#batch").content.firstElementChild.cloneNode(true));
  const row = rows.get(batch.id);
  const { total, completed, failed } = batch.request_counts;
  find(".name", row).textContent = batch.metadata?.filename ?? batch.input_file_id;
  find(".detail", row).textContent = `${batch.id}, ${new Date(1000 * batch.created_at).toLocaleString()}`;
  find(".status", row).textContent = batch.paused ? "paused" : batch.status.replace("_", " ");
  Object.assign(find("progress", row), { max: total || 1, value: completed + failed });
  find(".counts", row).textContent = total
    ? `${completed.toLocaleString()} of ${total.toLocaleString()} answered, ${failed.toLocaleString()} failed`
    : "";
  for (const button of row.querySelectorAll("button")) {
    const [isShown, act] = actions[button.dataset.action];
    button.hidden = !isShown(batch);
    button.onclick = () => attempt(button, () => act(batch));
  }
  return row;
}

async function refresh() {
  if (!task) {
    const health = await json("GET", "health");
    task = health.task;
    find("#model").textContent = `${health.model}, to ${task}`;
    find("#sign-in").hidden = true;
    find("main").hidden = false;
  }
  const batches = [];
  let page = { has_more: true };
  while (page.has_more && batches.length < wanted) {
    page = await json("GET", `v1/batches?limit=${PAGE}${page.last_id ? `&after=${page.last_id}` : ""}`);
    batches.push(...page.data);
  }
  const shown = batches.map(rowOf);
  const body = find("#batches");
  // Rows stay in place while they can, so that a button keeps its focus.
  if (shown.length !== body.children.length || shown.some((row, index) => row !== body.children[index])) {
    body.replaceChildren(...shown);
  }
  find("#empty").hidden = batches.length > 0;
  find("#older").hidden = !page.has_more;
}

async function upload(file) {
  const form = new FormData();
  form.append("purpose", "batch");
  form.append("file", file);
  const start = await file.slice(0, 100_000).text();
  const route = start.match(/"url"\s*:\s*"\/?(v1\/(?:chat\/completions|completions|responses|embeddings))"/)?.[1];
  const batch = {
    input_file_id: (await json("POST", "v1/files", form)).id,
    endpoint: route ?? (task === "embed" ? "v1/embeddings" : "v1/chat/completions"),
    metadata: { filename: file.name.slice(0, 255) },
  };
  await call("POST", "v1/batches", JSON.stringify(batch), { "Content-Type": "application/json" });
  find("#upload").reset();
}

function onSubmit(selector, work) {
  find(selector).onsubmit = (event) => {
    event.preventDefault();
    attempt(find("button", event.target), work);
  };
}

onSubmit("#sign-in", () => sessionStorage.setItem("key", find("#key").value.trim()));
onSubmit("#upload", () => upload(find("#file").files[0]));
find("#older").onclick = (event) => attempt(event.target, () => (wanted += PAGE));

async function poll(hadFailed) {
  let hasFailed = false;
  if (find("#sign-in").hidden) {
    await refresh().then(
      () => hadFailed && say(""),
      (error) => ((hasFailed = true), say(error.message)),
    );
  }
  setTimeout(poll, 1000, hasFailed);
}
poll(false);
