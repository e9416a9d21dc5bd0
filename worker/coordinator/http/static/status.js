import { offerModels } from "./chat.js";
import { baseUrl, call, hasKey, setKey, takeKeyFromAddress } from "./client.js";
import { byId, element, patch, patchRows, withData } from "./dom.js";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const HISTORY_POINTS = 60;

const speeds = [];
let isLocked = false; // The page then waits for a key, rather than fill the log with refusals.
let refreshes = 0;

const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
const whole = (value) => Math.round(value).toLocaleString("en");
const number = (value) => element("td", "number", whole(value));
const row = (key, ...cells) => withData(element("tr", "", ...cells), { key });
const badge = (state) => element("span", `badge ${state}`, state);
const note = (text) => element("small", "quiet", text ?? "");
const origin = (key_name, address) => (address ? note(key_name ? `${address}, key: ${key_name}` : address) : "");
const clock = (time) => element("td", "time", new Date(1000 * time).toLocaleTimeString("en-GB"));

function delay(ms) {
  if (ms === null) return element("td", "number quiet", "–");
  return element("td", "number", ms < 1000 ? `${whole(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
}

function slots(workers) {
  const [running, total] = [sum(workers, "running"), sum(workers, "slots")];
  const bar = Object.assign(element("progress"), { max: Math.max(total, 1), value: running });
  return element("td", "slots", bar, `${running} / ${total}`);
}

function modelRow({ name, workers, queued, first_token_ms }) {
  return row(
    name,
    element("td", "name", name),
    number(workers.length),
    slots(workers),
    number(queued),
    number(sum(workers, "tokens_per_second")),
    delay(first_token_ms),
  );
}

function drainButton({ name, is_drained }) {
  const label = is_drained ? "Resume" : "Drain";
  const button = withData(element("button", "plain small", label), { name, action: label.toLowerCase() });
  return Object.assign(button, { ariaLabel: `${label} ${name}` });
}

const rate = (value) => (value === null ? element("td", "number quiet", "–") : number(value));

function workerRow(worker, model, isAdmin) {
  const state = element("div", "row", badge(worker.state), isAdmin ? drainButton(worker) : "");
  return row(
    `${model.name} ${worker.name}`,
    element("td", "name", worker.name, note(worker.hardware), origin(worker.key_name, worker.address)),
    element("td", "model", model.name, note(worker.can_continue ? "" : "not known to continue answers")),
    element("td", "state", state, note(worker.reason ?? (worker.is_drained ? "by an admin" : ""))),
    slots([worker]),
    number(worker.tokens_per_second),
    rate(worker.prompt_rate),
    rate(worker.answer_rate),
    delay(worker.first_token_ms),
  );
}

function absentRow({ time, name, model, state, reason, key_name, address }) {
  return row(
    `${state} ${name} ${address}`,
    element("td", "name", name, origin(key_name, address)),
    clock(time),
    element("td", "model", model ?? "–"),
    element("td", "cause", badge(state), " ", reason),
  );
}

function failureRow({ time, request_id, key_name, model, worker_name, code, cause }) {
  return row(
    `${time} ${request_id}`,
    element("td", "name", element("code", "", request_id), note(key_name && `key: ${key_name}`)),
    clock(time),
    element("td", "model", model || "–"),
    element("td", "model", worker_name ?? "–"),
    element("td", "cause", cause, note(code)),
  );
}

function drawHistory(speed) {
  speeds.push(speed);
  if (speeds.length > HISTORY_POINTS) speeds.shift();
  const [top, last] = [Math.max(...speeds, 1), Math.max(speeds.length - 1, 1)];
  const points = speeds.map((value, index) => `${(100 * index) / last},${19 - (18 * value) / top}`);
  byId("history").setAttribute("points", points.join(" "));
}

function showTotals(models, workers, absent) {
  const count = (items, state) => items.filter((item) => item.state === state).length;
  const [speed, paused] = [sum(workers, "tokens_per_second"), count(workers, "paused")];
  const gone = ["left", "refused"].filter((state) => count(absent, state));
  patch(byId("total-workers"), whole(workers.length));
  patch(byId("total-unhealthy"), whole(paused));
  byId("total-unhealthy").classList.toggle("error", paused > 0);
  patch(byId("total-absent"), ["paused", ...gone.map((state) => `${count(absent, state)} ${state}`)].join(", "));
  patch(byId("total-slots"), `${sum(workers, "running")} / ${sum(workers, "slots")}`);
  patch(byId("total-queued"), whole(sum(models, "queued")));
  patch(byId("total-speed"), whole(speed));
  drawHistory(speed);
}

function show({ models, absent_workers, failures, key_name, is_admin }) {
  const byName = (one, other) => one.name.localeCompare(other.name, "en", { numeric: true });
  const workers = models.sort(byName).flatMap((model) => model.workers.sort(byName));
  showTotals(models, workers, absent_workers);
  patch(byId("change-key"), `Key: ${key_name}`);
  patchRows(byId("models"), models.map(modelRow));
  patchRows(
    byId("workers"),
    models.flatMap((model) => model.workers.map((worker) => workerRow(worker, model, is_admin))),
  );
  patchRows(byId("absent"), absent_workers.map(absentRow));
  patchRows(byId("failures"), failures.map(failureRow));
  byId("no-workers").hidden = workers.length > 0;
  byId("absent-card").hidden = absent_workers.length === 0;
  byId("failures-card").hidden = failures.length === 0;
  offerModels(models.filter((model) => model.workers.length).map((model) => model.name));
}

function keyHint(state) {
  if (state === "unreachable") return "The coordinator does not answer. Trying again.";
  return hasKey() ? "That key is wrong." : "One of CLIENT_API_KEYS, or of the config file.";
}

function showConnection(state) {
  isLocked = state === "locked";
  byId("connection").className = `badge ${state}`;
  patch(byId("connection"), state);
  patch(byId("key-hint"), keyHint(state));
  byId("fleet").classList.toggle("stale", state === "unreachable");
  if (state === "unreachable") return;
  const wasLocked = !byId("key-form").hidden;
  byId("key-form").hidden = !isLocked;
  byId("fleet").hidden = isLocked;
  byId("change-key").hidden = isLocked || !hasKey();
  if (isLocked) byId("key").focus();
  else if (wasLocked) byId("question").focus({ preventScroll: true });
}

async function refresh() {
  const turn = ++refreshes; // A late reply may be to a key that has since been replaced.
  try {
    const response = await call("status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const status = await response.json();
    if (turn !== refreshes) return;
    show(status);
    showConnection(status.ready ? "live" : "unready");
  } catch (error) {
    if (turn === refreshes) showConnection(error.status === 401 ? "locked" : "unreachable");
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key").value = "";
  byId("key").focus();
  refresh();
});
byId("change-key").addEventListener("click", () => {
  setKey("");
  refresh();
});
byId("workers").addEventListener("click", async ({ target, detail }) => {
  const { name, action } = target.dataset;
  if (!action || detail > 1) return; // The second half of a double click would undo the first.
  try {
    await call(`admin/workers/${encodeURIComponent(name)}/${action}`, { method: "POST" });
    byId("admin-error").hidden = true;
  } catch (error) {
    Object.assign(byId("admin-error"), { hidden: false, textContent: error.message });
  }
  refresh();
});
addEventListener("hashchange", () => {
  takeKeyFromAddress();
  refresh();
});

byId("worker-command").textContent =
  `BACKEND_URL=${baseUrl.replace("http", "ws")} API_KEY=KEY \\\n` +
  "INFERENCE_SERVER_URL=http://127.0.0.1:8080 MODEL_ID=ORG/MODEL python -m worker";
takeKeyFromAddress();
while (true) {
  if (!document.hidden && !isLocked) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
