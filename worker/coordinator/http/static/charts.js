// Who used how much, and how busy the fleet was.

import { number, row, whole } from "./cells.js";
import { call, TIMEOUT_MS } from "./client.js";
import { byId, element, patch, patchRows } from "./dom.js";

const REFRESH_MS = 5000;
const COLOURS = 6; // Further keys share the last.
const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [150, 42, 14, 8, 20];
const LABEL_WIDTH = 52;
const SPANS = {
  hour: { tickMinutes: [10, 20, 30], label: { timeStyle: "short" }, period: "minute" },
  day: { tickMinutes: [180, 360, 720], label: { timeStyle: "short" }, period: "hour" },
  week: { tickMinutes: [1440], label: { weekday: "short" }, period: "hour" },
};

let shown = null;
let dueAt = 0;
let requests = 0;

const total = (values) => values.reduce((sum, value) => sum + value, 0);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const swatch = (colour) => element("span", `swatch ${colour}`);

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// The top of the scale. Half of it is a round number too.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 4, 6, 8, 10].map((factor) => factor * power).find((top) => top >= value);
}

// Round times in the reader's own zone, as many as have room.
function* timeTicks(start, end, room) {
  const choices = SPANS[shown.span].tickMinutes;
  const every = choices.find((minutes) => (end - start) / 60 / minutes <= room) ?? choices.at(-1);
  for (let time = start; time < end; time += 300 - (time % 300)) {
    const moment = new Date(1000 * time);
    if ((60 * moment.getHours() + moment.getMinutes()) % every === 0) yield time;
  }
}

// Stacked bars, and a line if there is one.
function draw(svg, layers, line = []) {
  const { start, step, span, running } = shown;
  const [count, right] = [running.length, Math.max(svg.clientWidth - RIGHT, LEFT + 1)];
  const heights = running.map((_, period) => total(layers.map(({ values }) => values[period])));
  const top = roundUp(Math.max(...heights, ...line));
  const x = (period) => LEFT + ((right - LEFT) * period) / count;
  const y = (value) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - value / top);

  const scale = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: LEFT, x2: right, y1: y(value), y2: y(value) }),
    shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, compact(value)),
  ]);
  const times = [...timeTicks(start, start + count * step, (right - LEFT) / LABEL_WIDTH)].flatMap((time) => {
    const [at, label] = [x((time - start) / step), new Date(1000 * time).toLocaleString("en-GB", SPANS[span].label)];
    return [
      shape("line", { x1: at, x2: at, y1: y(0), y2: y(0) + 4 }),
      shape("text", { x: at, y: HEIGHT - 3, "text-anchor": "middle" }, label),
    ];
  });
  const bars = running.flatMap((_, period) => {
    const when = new Date(1000 * (start + period * step));
    let level = 0;
    return layers
      .filter(({ values }) => values[period] > 0)
      .map(({ name, colour, values }) => {
        const [below, above] = [y(level), y((level += values[period]))];
        const box = { x: x(period), y: above, width: 0.85 * (x(1) - x(0)), height: below - above };
        const time = when.toLocaleString("en-GB", { weekday: "short", hour: "2-digit", minute: "2-digit" });
        return shape("rect", { ...box, class: colour }, shape("title", {}, `${time}, ${name}: ${compact(values[period])}`));
      });
  });
  const points = line.map((value, period) => `${x(period)},${y(value)} ${x(period + 1)},${y(value)}`);
  patch(svg, ...scale, ...times, shape("g", {}, ...bars), shape("polyline", { points: points.join(" ") }));
}

function show() {
  if (!shown) return;
  const users = Object.keys({ ...shown.requests, ...shown.tokens })
    .map((name) => ({ name, values: series(shown.tokens, name), requests: total(series(shown.requests, name)) }))
    .sort((one, other) => total(other.values) - total(one.values))
    .map((user, rank) => ({ ...user, colour: `colour-${Math.min(rank + 1, COLOURS)}` }));
  const allTokens = total(users.map(({ values }) => total(values)));
  const jobs = [
    { name: "running", colour: "colour-1", values: shown.running },
    { name: "queued", colour: "colour-2", values: shown.queued },
  ];
  patch(byId("period"), SPANS[shown.span].period);
  draw(byId("tokens-chart"), users);
  draw(byId("load-chart"), jobs, shown.slots);
  patchRows(
    byId("users"),
    users.map(({ name, colour, values, requests }) =>
      row(
        name,
        element("td", "name", swatch(colour), name),
        number(requests),
        number(total(values)),
        element("td", "number", `${whole((100 * total(values)) / (allTokens || 1))}%`),
      ),
    ),
  );
  byId("users").closest("table").hidden = users.length === 0;
}

const series = (byKey, name) => (Object.hasOwn(byKey, name) ? byKey[name] : shown.running.map(() => 0));

export async function refreshCharts() {
  if (Date.now() < dueAt) return;
  dueAt = Date.now() + REFRESH_MS;
  const [turn, span] = [++requests, byId("span").value];
  try {
    const response = await call(`history?span=${span}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const history = await response.json();
    if (turn !== requests) return;
    shown = { ...history, span };
    byId("charts").hidden = false;
    byId("charts-error").hidden = true;
    show();
  } catch (error) {
    if (turn === requests && error.status) showError("load the charts", error);
  }
}

export function forgetCharts() {
  [shown, dueAt] = [null, 0];
  requests++;
  byId("charts").hidden = true;
  for (const id of ["tokens-chart", "load-chart", "users"]) byId(id).replaceChildren();
}

function showError(action, error) {
  Object.assign(byId("charts-error"), { hidden: false, textContent: `Could not ${action}. ${error.message}` });
}

addEventListener("resize", show);
byId("span").addEventListener("change", () => {
  dueAt = 0;
  refreshCharts();
});
// A plain link would not carry the key.
byId("download").addEventListener("click", async () => {
  try {
    const href = URL.createObjectURL(await (await call("usage?format=csv")).blob());
    Object.assign(element("a"), { href, download: "usage.csv" }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    showError("download the usage", error);
  }
});
