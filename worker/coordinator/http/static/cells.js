// The parts that the status page's tables share.

import { element, withData } from "./dom.js";

export const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
export const whole = (value) => Math.round(value).toLocaleString("en");
export const byName = (one, other) => one.name.localeCompare(other.name, "en", { numeric: true });
export const row = (key, ...cells) => withData(element("tr", "", ...cells), { key });
export const badge = (state) => element("span", `badge ${state}`, state);
export const note = (text) => element("small", "quiet", text ?? "");
export const origin = ({ key_name, address }) => note(address && key_name ? `${address}, key: ${key_name}` : address);

export function number(value) {
  return value === null ? element("td", "number quiet", "–") : element("td", "number", whole(value));
}

export function delay(ms) {
  if (ms === null) return number(null);
  return element("td", "number", ms < 1000 ? `${whole(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
}

export function clock(time) {
  const moment = new Date(1000 * time);
  const isToday = moment.toDateString() === new Date().toDateString();
  const date = isToday ? "" : moment.toLocaleDateString("en-GB", { dateStyle: "medium" });
  return element("td", "time", moment.toLocaleTimeString("en-GB"), note(date));
}

export function slots(workers) {
  const [running, total] = [sum(workers, "running"), sum(workers, "slots")];
  const bar = Object.assign(element("progress"), { max: Math.max(total, 1), value: running });
  return element("td", "slots", bar, `${running} / ${total}`);
}
