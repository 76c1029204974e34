// Whatever comes from a user or a model is set as textContent, never as HTML.
const find = (selector, within = document) => within.querySelector(selector);
const PAGE = 20;
const SHOWN_ERRORS = 200;
const SHOWN_ERROR_BYTES = 1e6;
const PATIENCE_MS = 4000;
const HEALTH_MS = 15_000; // the server waits ten seconds for its model
let health = null;
let healthAskedAt = 0;
let seenAt = null;
let refreshes = 0;

// Talking to the server

class Unreachable extends Error {
  message = "The server cannot be reached.";
}
class SignedOut extends Error {}

function signOut(message) {
  sessionStorage.removeItem("key");
  find("#sign-in").hidden = false;
  find("main").hidden = true;
  return new SignedOut(message);
}

async function reaching(work) {
  try {
    return await work;
  } catch {
    throw new Unreachable();
  }
}

async function call(method, path, { headers = {}, ...options } = {}) {
  const key = sessionStorage.getItem("key");
  const [odd] = key?.match(/[^\x20-\x7e\xa0-\xff]/u) ?? [];
  if (odd) {
    const code = odd.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
    throw signOut(`That key has a character that no key can have: "${odd}" (U+${code}). Copy it again.`);
  }
  headers = key ? { ...headers, "X-API-Key": key } : headers;
  const reply = await reaching(fetch(path, { method, headers, cache: "no-store", ...options }));
  if (reply.status === 401) throw signOut(key ? "That key is wrong." : "");
  if (reply.ok) return reply;
  const problem = await reply.clone().json().catch(() => null);
  if (problem?.model) return reply; // the health of a server whose model does not answer
  if (problem?.error?.message) throw new Error(problem.error.message);
  throw reply.status >= 500 ? new Unreachable() : new Error(`A proxy before the server answered ${reply.status}.`);
}

const json = async (...request) => reaching((await call(...request)).json());
const look = (path, patience = PATIENCE_MS) => json("GET", path, { signal: AbortSignal.timeout(patience) });

async function save(path, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await reaching((await call("GET", path)).blob()));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

async function firstLines(path) {
  const reader = (await call("GET", path)).body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let chunk; text.length < SHOWN_ERROR_BYTES && !(chunk = await reaching(reader.read())).done; ) {
    text += chunk.value;
  }
  reader.cancel();
  return text.split("\n").slice(0, -1).slice(0, SHOWN_ERRORS).map((line) => JSON.parse(line));
}

// Words

const count = (number, unit) => `${number.toLocaleString()} ${unit}${number === 1 ? "" : unit.endsWith("h") ? "es" : "s"}`;
const date = (seconds) => new Date(1000 * seconds).toLocaleString();
const apart = (name) => `\u2068${name}\u2069`; // so that a name's own direction does not reorder the sentence

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : count(bytes, "byte");
}

function age(since) {
  const seconds = Math.round((Date.now() - since) / 1000);
  if (seconds < 120) return count(seconds, "second");
  return seconds < 7200 ? count(Math.floor(seconds / 60), "minute") : count(Math.floor(seconds / 3600), "hour");
}

function say(message) {
  find("#problem").textContent = message;
  find("#problem").hidden = !message;
}

function showOutage(cause) {
  find("#outage").hidden = !cause;
  document.body.classList.toggle("stale", Boolean(cause));
  if (find("#outage b").textContent !== cause) find("#outage b").textContent = cause;
  showAge();
}

function showAge() {
  const figures = seenAt && `The figures below are ${age(seenAt)} old, from ${date(seenAt / 1000)}. `;
  find("#outage span").textContent = `${figures ?? ""}This page keeps trying.`;
}

// Batches

const isOpen = (batch) => ["validating", "in_progress"].includes(batch.status);
const failed = (batch) => batch.request_counts.failed - batch.not_run;
const nameOf = (batch) => batch.metadata?.filename ?? batch.input_filename;
const post = (verb) => (batch) => call("POST", `v1/batches/${batch.id}/${verb}`);
const download = (kind, ending) => (batch) => save(`v1/batches/${batch.id}/files/${kind}`, `${batch.id}_${ending}.jsonl`);

function standing(batch) {
  if (batch.paused) return ["paused", `It expires at ${date(batch.expires_at)}.`];
  if (batch.held_up_by) return ["held up", batch.held_up_by];
  if (!batch.waiting) return [batch.status.replace("_", " "), batch.errors?.data[0].message ?? ""];
  const { behind, batches_ahead: ahead } = batch.waiting;
  const others = ahead > 1 ? ` and ${count(ahead - 1, "other batch")}` : "";
  return ["waiting", `behind ${apart(behind.input_filename)} (${behind.id})${others}`];
}

function fillBatch(row, batch) {
  const { total, completed } = batch.request_counts;
  const through = completed + failed(batch);
  const rest = total > through ? `, ${(total - through).toLocaleString()} ${isOpen(batch) ? "to go" : "not run"}` : "";
  find(".name", row).textContent = nameOf(batch);
  find(".detail", row).textContent = `${batch.id}, ${date(batch.created_at)}`;
  [find(".status", row).textContent, find(".reason", row).textContent] = standing(batch);
  const bar = Object.assign(find("progress", row), { max: total || 1, value: completed });
  bar.style.setProperty("--through", `${(100 * through) / (total || 1)}%`);
  find(".counts", row).textContent = total
    ? `${completed.toLocaleString()} of ${total.toLocaleString()} answered, ${failed(batch).toLocaleString()} failed${rest}`
    : "";
}

async function showErrors(batch) {
  const messages = (batch.errors?.data ?? []).map((error) => error.message);
  const lines = failed(batch) ? await firstLines(`v1/batches/${batch.id}/files/error`) : [];
  const own = lines.filter((line) => !line.error.code.startsWith("batch_"));
  messages.push(...own.map((line) => (line.custom_id === null ? "" : `${line.custom_id}: `) + line.error.message));
  const more = failed(batch) - own.length;
  if (more > 0) messages.push(`Download the errors for the other ${more.toLocaleString()}.`);
  const items = messages.map((textContent) => Object.assign(document.createElement("li"), { textContent, dir: "auto" }));
  find("#errors ul").replaceChildren(...items);
  find("#errors").showModal();
}

// While it runs, the last few answers are counted and not yet stored.
const isAtRest = (batch) => isOpen(batch) && (batch.paused || batch.waiting);
// Each action's button: when it is shown, and what it does.
const batchActions = {
  pause: [(batch) => isOpen(batch) && !batch.paused, post("pause")],
  resume: [(batch) => isOpen(batch) && batch.paused, post("resume")],
  cancel: [isOpen, (batch) => confirm("Cancel this batch? Its answers so far are kept.") && post("cancel")(batch)],
  soFar: [(batch) => isAtRest(batch) && batch.request_counts.completed, download("output", "output_so_far")],
  download: [(batch) => batch.output_file_id, download("output", "output")],
  errors: [(batch) => batch.errors || (failed(batch) && (isAtRest(batch) || batch.error_file_id)), showErrors],
  downloadErrors: [(batch) => batch.error_file_id || (isAtRest(batch) && failed(batch)), download("error", "error")],
  delete: [
    () => true,
    (batch) =>
      confirm("Delete this batch and its results? Its upload stays under Files.") &&
      call("DELETE", `v1/batches/${batch.id}`),
  ],
};

// Files

function fillFile(row, file) {
  const kind = file.purpose === "batch" ? "uploaded" : "written by its batch";
  find(".name", row).textContent = file.filename;
  find(".detail", row).textContent = `${size(file.bytes)}, ${kind} ${date(file.created_at)}`;
}

const fileActions = {
  download: [() => true, (file) => save(`v1/files/${file.id}/content`, file.filename)],
  delete: [() => true, (file) => confirm(`Delete ${apart(file.filename)}?`) && call("DELETE", `v1/files/${file.id}`)],
};

async function upload(file) {
  if (!health) await askForHealth();
  if (file.size > health?.max_upload_mb * 2 ** 20) {
    throw new Error(`${apart(file.name)} has ${size(file.size)}, and the limit is ${health.max_upload_mb} MiB.`);
  }
  const form = new FormData();
  form.append("purpose", "batch");
  form.append("file", file);
  const start = await file.slice(0, 100_000).text();
  const route = start.match(/"url"\s*:\s*"\/?(v1\/(?:chat\/completions|completions|responses|embeddings))"/)?.[1];
  const body = JSON.stringify({
    input_file_id: (await json("POST", "v1/files", { body: form })).id,
    endpoint: route ?? (health?.task === "embed" ? "v1/embeddings" : "v1/chat/completions"),
    metadata: { filename: file.name.slice(0, 255) },
  });
  await call("POST", "v1/batches", { body, headers: { "Content-Type": "application/json" } });
  find("#upload").reset();
}

// The two lists

class List {
  rows = new Map();
  wanted = PAGE;

  constructor(name, fill, actions) {
    Object.assign(this, { name, fill, actions, section: find(`#${name}`) });
    find(".older", this.section).onclick = (event) => attempt(event.target, () => (this.wanted += PAGE));
  }

  async fetch() {
    const data = [];
    let page = { has_more: true };
    while (page.has_more && data.length < this.wanted) {
      page = await look(`v1/${this.name}?limit=${PAGE}${page.last_id ? `&after=${page.last_id}` : ""}`);
      data.push(...page.data);
    }
    return { ...page, data };
  }

  show({ data, has_more: hasMore }) {
    this.rows = new Map(data.map((record) => [record.id, this.rowOf(record)]));
    const [shown, body] = [[...this.rows.values()], find("tbody, ul", this.section)];
    // Rows stay in place while they can, so that a button keeps its focus.
    if (shown.length !== body.children.length || shown.some((row, index) => row !== body.children[index])) {
      body.replaceChildren(...shown);
    }
    find(".empty", this.section).hidden = data.length > 0;
    find(".older", this.section).hidden = !hasMore;
  }

  rowOf(record) {
    const row = this.rows.get(record.id) ?? find("template", this.section).content.firstElementChild.cloneNode(true);
    this.fill(row, record);
    for (const button of row.querySelectorAll("button")) {
      const [isShown, act] = this.actions[button.dataset.action];
      button.hidden = !isShown(record);
      button.onclick = () => attempt(button, () => act(record));
    }
    return row;
  }
}

const lists = [new List("batches", fillBatch, batchActions), new List("files", fillFile, fileActions)];

// Beside the lists, which a model that does not answer must not hold up.
async function askForHealth() {
  healthAskedAt = Date.now();
  health = await look("health", HEALTH_MS).catch(() => health);
  if (health) find("#model").textContent = `${health.model}, to ${health.task}`;
  find("#no-model").hidden = health?.model_loaded !== false;
}

async function refresh() {
  const turn = ++refreshes;
  try {
    const batches = await lists[0].fetch();
    const files = await lists[1].fetch();
    if (turn < refreshes) return;
    if (Date.now() - healthAskedAt > HEALTH_MS) askForHealth();
    seenAt = Date.now();
    find("#space").textContent = `${count(files.total_files, "file")}, ${size(files.total_bytes)} in all`;
    [batches, files].forEach((page, index) => lists[index].show(page));
    find("#sign-in").hidden = true;
    find("main").hidden = false;
    showOutage("");
  } catch (error) {
    if (turn < refreshes && !(error instanceof SignedOut)) return;
    healthAskedAt = 0; // the server may come back with another model
    showOutage(error instanceof SignedOut ? "" : error.message);
    if (error instanceof SignedOut) say(error.message);
  }
}

async function attempt(button, work) {
  button.disabled = true;
  say("");
  try {
    await work();
  } catch (error) {
    const what = `"${button.textContent}" got no answer from the server, and may not have been done.`;
    say(error instanceof Unreachable ? what : error.message);
  }
  if (!isSignedOut()) await refresh();
  button.disabled = false;
}

function onSubmit(selector, work) {
  find(selector).onsubmit = (event) => {
    event.preventDefault();
    attempt(find("button", event.target), work);
  };
}

const isSignedOut = () => !find("#sign-in").hidden && sessionStorage.getItem("key") === null;
onSubmit("#sign-in", () => sessionStorage.setItem("key", find("#key").value.trim()));
onSubmit("#upload", () => upload(find("#file").files[0]));

async function poll() {
  if (!isSignedOut()) await refresh();
  setTimeout(poll, 1000);
}
setInterval(showAge, 1000);
poll();
