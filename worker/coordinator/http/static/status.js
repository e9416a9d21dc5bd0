import { badge, byName, clock, delay, note, number, origin, row, slots, sum, whole } from "./cells.js";
import { forgetCharts, refreshCharts } from "./charts.js";
import { forgetChat, offerModels } from "./chat.js";
import { call, hasKey, setKey, takeKeyFromAddress, TIMEOUT_MS } from "./client.js";
import { byId, element, patch, patchRows } from "./dom.js";
import { machinesOf, showMachines } from "./machines.js";

const REFRESH_MS = 1000;
const HISTORY_POINTS = 60;

const speeds = [];
let isLocked = false; // The page then waits for a key, rather than fill the log with refusals.
let refreshes = 0;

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

// A machine leaves once for each of its models.
function departuresOf(absent) {
  const groups = Map.groupBy(absent, ({ state, name, address, process }) => `${state} ${name} ${address} ${process}`);
  return [...groups].map(([key, own]) => ({ ...own[0], key, models: own.map(({ model }) => model ?? "–") }));
}

function absentRow(absent) {
  return row(
    absent.key,
    element("td", "name", absent.name, origin(absent)),
    clock(absent.time),
    element("td", "model", absent.models.join(", ")),
    element("td", "cause", badge(absent.state), " ", absent.reason),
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

// A machine offers the same slots to each of its models.
function slotsOf({ offers }) {
  return Math.max(sum(offers, "running"), ...offers.map((offer) => offer.slots));
}

function showTotals(models, machines, absent) {
  const workers = machines.flatMap((machine) => machine.offers);
  const count = (items, state) => items.filter((item) => item.state === state).length;
  const speed = sum(workers, "tokens_per_second");
  const paused = machines.filter((machine) => count(machine.offers, "paused")).length;
  const gone = ["left", "refused"].filter((state) => count(absent, state));
  patch(byId("total-workers"), whole(machines.length));
  patch(byId("total-unhealthy"), whole(paused));
  byId("total-unhealthy").classList.toggle("error", paused > 0);
  patch(byId("total-absent"), ["paused", ...gone.map((state) => `${count(absent, state)} ${state}`)].join(", "));
  const allSlots = machines.reduce((total, machine) => total + slotsOf(machine), 0);
  patch(byId("total-slots"), `${sum(workers, "running")} / ${allSlots}`);
  patch(byId("total-queued"), whole(sum(models, "queued")));
  patch(byId("total-speed"), whole(speed));
  drawHistory(speed);
}

function show(status) {
  const { models, failures } = status;
  const departures = departuresOf(status.absent_workers);
  models.sort(byName);
  showTotals(models, machinesOf(status), departures);
  showMachines(status);
  patch(byId("change-key"), `Key: ${status.key_name}`);
  patchRows(byId("models"), models.map(modelRow));
  patchRows(byId("absent"), departures.map(absentRow));
  patchRows(byId("failures"), failures.map(failureRow));
  byId("models-card").hidden = models.length === 0;
  byId("absent-card").hidden = departures.length === 0;
  byId("failures-card").hidden = failures.length === 0;
  offerModels(status.chat_models);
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
    refreshCharts();
  } catch (error) {
    if (turn === refreshes) showConnection(error.status === 401 ? "locked" : "unreachable");
  }
}

// The next person must see nothing of the last, even while the coordinator does not answer.
function startWithNewKey() {
  byId("fleet").hidden = true;
  forgetChat();
  forgetCharts();
  refresh();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key").value = "";
  byId("key").focus();
  startWithNewKey();
});
byId("change-key").addEventListener("click", () => {
  setKey("");
  showConnection("locked");
  startWithNewKey();
});
addEventListener("hashchange", () => {
  if (takeKeyFromAddress()) startWithNewKey();
});
addEventListener("fleetchange", refresh);

takeKeyFromAddress();
while (true) {
  if (!document.hidden && !isLocked) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
