import { offerModels } from "./chat.js";
import { call, hasKey, setKey, takeKeyFromAddress } from "./client.js";
import { byId, element } from "./dom.js";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const HISTORY_POINTS = 60;

const speeds = [];

const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
const whole = (value) => Math.round(value).toLocaleString("en");
const number = (value) => element("td", "number", whole(value));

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
  return element(
    "tr",
    "",
    element("td", "name", name),
    number(workers.length),
    slots(workers),
    number(queued),
    number(sum(workers, "tokens_per_second")),
    delay(first_token_ms),
  );
}

function workerRow(worker, model) {
  return element(
    "tr",
    "",
    element("td", "name", worker.name, element("small", "quiet", worker.hardware)),
    element("td", "model", model.name),
    element("td", "", element("span", `badge ${worker.state}`, worker.state)),
    slots([worker]),
    number(worker.tokens_per_second),
    delay(worker.first_token_ms),
  );
}

function drawHistory(speed) {
  speeds.push(speed);
  if (speeds.length > HISTORY_POINTS) speeds.shift();
  const [top, last] = [Math.max(...speeds, 1), Math.max(speeds.length - 1, 1)];
  const points = speeds.map((value, index) => `${(100 * index) / last},${19 - (18 * value) / top}`);
  byId("history").setAttribute("points", points.join(" "));
}

function show(models) {
  const byName = (one, other) => one.name.localeCompare(other.name, "en", { numeric: true });
  const workers = models.sort(byName).flatMap((model) => model.workers.sort(byName));
  const speed = sum(workers, "tokens_per_second");
  byId("total-workers").textContent = whole(workers.length);
  byId("total-slots").textContent = `${sum(workers, "running")} / ${sum(workers, "slots")}`;
  byId("total-queued").textContent = whole(sum(models, "queued"));
  byId("total-speed").textContent = whole(speed);
  drawHistory(speed);
  byId("models").replaceChildren(...models.map(modelRow));
  byId("workers").replaceChildren(
    ...models.flatMap((model) => model.workers.map((worker) => workerRow(worker, model))),
  );
  byId("no-workers").hidden = workers.length > 0;
  offerModels(models.filter((model) => model.workers.length).map((model) => model.name));
}

function showConnection(state) {
  const badge = byId("connection");
  if (badge.textContent !== state) {
    Object.assign(badge, { className: `badge ${state}`, textContent: state });
  }
  byId("fleet").classList.toggle("stale", state === "unreachable");
  if (state !== "unreachable") {
    byId("key-form").hidden = state !== "locked";
    byId("fleet").hidden = state === "locked";
  }
}

async function refresh() {
  try {
    const response = await call("status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const status = await response.json();
    show(status.models);
    showConnection(status.ready ? "live" : "unready");
  } catch (error) {
    showConnection(error.status === 401 ? "locked" : "unreachable");
    byId("key-hint").textContent = hasKey() ? "That key is wrong." : "One of CLIENT_API_KEYS.";
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key").value = "";
  refresh();
});
addEventListener("hashchange", takeKeyFromAddress);

takeKeyFromAddress();
while (true) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
