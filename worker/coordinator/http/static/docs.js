// Adds openapi.json to the page: first the routes, then the schemas that they link to.

import { baseUrl, call } from "./client.js";
import { byId, element, patchRows } from "./dom.js";

const MODELS_TIMEOUT_MS = 2000;

const main = document.querySelector("main");
const row = (tag, ...cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
const link = (id, text) => Object.assign(element("a", "", text), { href: `#${id}` });
const card = (id, ...children) => Object.assign(element("section", "card", ...children), { id });

// Descriptions mark code with backticks.
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));

function table(headings, rows) {
  const body = element("tbody");
  const node = element("table", "", element("thead", "", row("th", ...headings)), body);
  patchRows(body, rows);
  return node;
}

function typeOf(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return link(name, name);
  }
  if (schema.anyOf) {
    return element("span", "", ...schema.anyOf.flatMap((option) => [" or ", typeOf(option)]).slice(1));
  }
  if (schema.items) return element("span", "", "list of ", typeOf(schema.items));
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" or ");
  if ("minimum" in schema && "maximum" in schema) return `${schema.type}, ${schema.minimum} to ${schema.maximum}`;
  return schema.type ?? "any";
}

function curl(path, method, { requestBody, security }) {
  const body = requestBody?.content["application/json"].example;
  const address = baseUrl + path.replace(/\{(\w+)\}/, (_, name) => name.toUpperCase());
  return [
    `curl ${method === "get" || body ? "" : `-X ${method.toUpperCase()} `}${address}`,
    security && '-H "Authorization: Bearer $CLIENT_API_KEY"',
    body && '-H "Content-Type: application/json"',
    body && `-d '${JSON.stringify(body).replaceAll("'", "\\u0027")}'`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}

function routeCard(path, method, operation) {
  const bodies = [["Request", operation.requestBody], ...Object.entries(operation.responses)];
  const rows = bodies.flatMap(([name, body]) =>
    Object.entries(body?.content ?? {}).map(([media, { schema }]) =>
      row("td", name === "default" ? "Error" : name, media, typeOf(schema)),
    ),
  );
  return card(
    path,
    element("h2", "", element("code", "", `${method.toUpperCase()} ${path}`)),
    element("p", "quiet", ...prose(operation.summary)),
    element("pre", "", curl(path, method, operation)),
    table(["Body", "Media type", "Type"], rows),
  );
}

function schemaCard(name, { description = "", properties = {}, required = [] }) {
  const rows = Object.entries(properties).map(([field, schema]) => {
    const fallback = required.includes(field) ? "required" : (JSON.stringify(schema.default) ?? "");
    const meaning = schema.description && element("span", "", ...prose(schema.description));
    return row("td", element("code", "", field), typeOf(schema), fallback, meaning);
  });
  const fields = table(["Field", "Type", "Default", "Meaning"], rows);
  return card(name, element("h2", "", name), element("p", "quiet", ...prose(description)), fields);
}

// With the key of the status page, or where none is needed, the examples name a real model.
async function firstModel() {
  try {
    const response = await call("v1/models", { signal: AbortSignal.timeout(MODELS_TIMEOUT_MS) });
    const { data } = await response.json();
    // Workers choose these names, and the examples go into a shell.
    return data.find(({ id, task }) => task === "generate" && /^[\w./:@-]+$/.test(id))?.id;
  } catch {
    return undefined;
  }
}

const { paths, components } = await (await fetch("openapi.json")).json();
const model = (await firstModel()) ?? "MODEL";
const guide = [...main.children];
const routes = Object.entries(paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, operation]) => routeCard(path, method, operation)),
);
const schemas = Object.entries(components.schemas).map(([name, schema]) => schemaCard(name, schema));
main.append(...routes, ...schemas);

for (const example of main.querySelectorAll("pre")) {
  example.textContent = example.textContent.replaceAll("BASE_URL", baseUrl);
  if (example.closest("section").id !== "/v1/embeddings") {
    example.textContent = example.textContent.replaceAll('"MODEL"', `"${model}"`);
  }
}
for (const [heading, cards] of Object.entries({ Guide: guide, Routes: routes, Types: schemas })) {
  const links = cards.map((section) => link(section.id, section.querySelector("h2").textContent));
  byId("index").append(element("h3", "", heading), ...links);
}
byId(location.hash.slice(1))?.scrollIntoView(); // It did not exist when the browser looked.
