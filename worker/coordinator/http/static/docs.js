// Shows openapi.json: first the routes, then the schemas that they link to.

import { byId, element } from "./dom.js";

const row = (tag, ...cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
const table = (headings, rows) => element("table", "", row("th", ...headings), ...rows);

function typeOf(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return Object.assign(element("a", "", name), { href: `#${name}` });
  }
  if (schema.anyOf) {
    return element("span", "", ...schema.anyOf.flatMap((option) => [" or ", typeOf(option)]).slice(1));
  }
  if (schema.items) return element("span", "", "list of ", typeOf(schema.items));
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" or ");
  return schema.maximum ? `${schema.type}, ${schema.minimum} to ${schema.maximum}` : schema.type;
}

function routeCard(path, method, { summary, requestBody, responses, security }) {
  const bodies = [["Request", requestBody], ...Object.entries(responses)];
  const rows = bodies.flatMap(([name, body]) =>
    Object.entries(body?.content ?? {}).map(([media, { schema }]) =>
      row("td", name === "default" ? "Error" : name, media, typeOf(schema)),
    ),
  );
  return element(
    "section",
    "card",
    element("h2", "", element("code", "", `${method.toUpperCase()} ${path}`)),
    element("p", "quiet", summary, security ? " Needs Authorization: Bearer KEY." : ""),
    table(["Body", "Media type", "Type"], rows),
  );
}

function schemaCard(name, { description = "", properties, required }) {
  const rows = Object.entries(properties).map(([field, schema]) => {
    const fallback = required.includes(field) ? "required" : (JSON.stringify(schema.default) ?? "");
    return row("td", element("code", "", field), typeOf(schema), fallback, schema.description ?? "");
  });
  const heading = [element("h2", "", name), element("p", "quiet", description)];
  const card = element("section", "card", ...heading, table(["Field", "Type", "Default", ""], rows));
  return Object.assign(card, { id: name });
}

const { paths, components } = await (await fetch("openapi.json")).json();
byId("reference").append(
  ...Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => routeCard(path, method, operation)),
  ),
  ...Object.entries(components.schemas).map(([name, schema]) => schemaCard(name, schema)),
);
byId(location.hash.slice(1))?.scrollIntoView(); // It did not exist when the browser looked.
