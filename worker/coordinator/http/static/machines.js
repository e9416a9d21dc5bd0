// The card of machines: what each runs, draining one, and adding one.

import { badge, byName, delay, note, number, origin, row, slots, sum } from "./cells.js";
import { baseUrl, call, TIMEOUT_MS } from "./client.js";
import { byId, element, patch, patchRows, withData } from "./dom.js";

const REFUSAL_MS = 10_000; // So long a refused order stays on show.
const LOOPBACK = /^((.+\.)?localhost\.?|127(\.\d+){3}|0\.0\.0\.0|\[::1?\])$/;

let latest = null; // The status, so that the filter acts at once.
let errorUntil = 0;

// The status has a worker for each model of a machine.
export function machinesOf({ models }) {
  const offers = models.flatMap((model) => model.workers.map((worker) => ({ ...worker, model: model.name })));
  return [...Map.groupBy(offers, (offer) => offer.process).values()].map((own) => ({ ...own[0], offers: own }));
}

function trouble({ state, version }) {
  if (state === "paused") return 3;
  if (state === "draining") return 2;
  return version && version !== latest.version ? 1 : 0;
}

const worst = (machine) => Math.max(...machine.offers.map(trouble));
const loading = (offer) => (offer.warmth === "loaded" ? "loaded" : "not loaded");
const stateOf = (offer, machine) => (offer.is_drained && !sum(machine.offers, "running") ? "drained" : offer.state);

function drainButton({ name, is_drained }) {
  const label = is_drained ? "Resume" : "Drain";
  const button = withData(element("button", "plain small", label), { name, action: label.toLowerCase() });
  return Object.assign(button, { ariaLabel: `${label} ${name}` });
}

function nameCell(machine) {
  const version = note(machine.version ?? "Open-Assistant's worker");
  if (machine.version && machine.version !== latest.version) {
    version.append(`, but the coordinator has ${latest.version}`);
    version.className = "warning";
  }
  return element("td", "name", machine.name, version, note(machine.hardware), origin(machine));
}

function offerRow(offer, machine, isFirst) {
  const state = stateOf(offer, machine);
  const order = state === "drained" ? "its jobs have finished" : "by an admin";
  const controls = element("div", "row", badge(state), isFirst && latest.is_admin ? drainButton(machine) : "");
  const limit = offer.can_continue ? "" : ", not known to continue answers";
  const node = row(
    `${machine.process} ${offer.model}`,
    isFirst ? nameCell(machine) : element("td"),
    element("td", "model", offer.model, note(loading(offer) + limit)),
    element("td", "state", controls, note(offer.reason), note(offer.is_drained && isFirst ? order : "")),
    slots([offer]),
    number(offer.tokens_per_second),
    number(offer.prompt_rate),
    number(offer.answer_rate),
    delay(offer.first_token_ms),
  );
  if (!isFirst) node.className = "same-machine";
  return node;
}

function rowsOf(machine) {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const matches = (offer) => {
    const warmth = offer.warmth === "loaded" ? "loaded" : ""; // Or "loaded" would find them all.
    const facts = [offer.name, offer.version, offer.hardware, offer.address, offer.model, warmth];
    const text = [...facts, stateOf(offer, machine)].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  return machine.offers
    .filter(matches)
    .sort((one, other) => trouble(other) - trouble(one) || loading(one).localeCompare(loading(other)))
    .map((offer, index) => offerRow(offer, machine, index === 0));
}

function whyEmpty(machines) {
  if (machines.length) return "No machine matches the filter.";
  return latest.is_limited ? "No worker for your models." : "None is connected.";
}

function showTable() {
  const machines = machinesOf(latest).sort((one, other) => worst(other) - worst(one) || byName(one, other));
  const rows = machines.flatMap(rowsOf);
  const focused = document.activeElement; // A row that moves loses the focus.
  patchRows(byId("workers"), rows);
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  patch(byId("no-workers"), whyEmpty(machines));
  byId("no-workers").hidden = rows.length > 0;
}

const forShell = (text) => (/^[\w:/.@+-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function showCommands({ version, source, needs_worker_key }) {
  const key = needs_worker_key ? " API_KEY=KEY" : "";
  patch(byId("install-place"), source ? "" : ` from a copy of the repository at release ${version}`);
  patch(byId("install-command"), `pip install ${forShell(source ?? ".")}`);
  patch(
    byId("worker-command"),
    `BACKEND_URL=${forShell(baseUrl.replace("http", "ws"))}${key} \\\n` +
      "INFERENCE_SERVER_URL=http://127.0.0.1:11434 python -m worker",
  );
  byId("key-advice").hidden = !needs_worker_key;
  byId("address-warning").hidden = !LOOPBACK.test(location.hostname);
}

export function showMachines(status) {
  if (!latest && !status.is_limited && !machinesOf(status).length) byId("add-machine").open = true;
  latest = status;
  showTable();
  showCommands(status);
  if (Date.now() >= errorUntil) byId("admin-error").hidden = true;
}

byId("filter").addEventListener("input", showTable);
byId("workers").addEventListener("click", async ({ target, detail }) => {
  const { name, action } = target.dataset;
  if (!action || detail > 1) return; // The second half of a double click would undo the first.
  try {
    const options = { method: "POST", signal: AbortSignal.timeout(TIMEOUT_MS) };
    await call(`admin/workers/${encodeURIComponent(name)}/${action}`, options);
    errorUntil = 0;
  } catch (error) {
    // An outage's message goes with the next status, which shows that it is over.
    const isRefused = error.status < 500;
    const cause = error.status ? error.message : "The coordinator does not answer.";
    errorUntil = isRefused ? Date.now() + REFUSAL_MS : 0;
    Object.assign(byId("admin-error"), { hidden: false, textContent: `Could not ${action} ${name}. ${cause}` });
  }
  dispatchEvent(new Event("fleetchange"));
});
