export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that a worker or a model says can become markup.
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function withData(node, data) {
  Object.assign(node.dataset, data);
  return node;
}

// Makes `parent` hold the same as `wanted`, but touches only what differs, so that a selection and
// the focus outlast a refresh. A node is matched by its `data-key`, or else by its place.
export function patch(parent, ...wanted) {
  const old = byKey(parent.childNodes);
  const next = byKey(element("div", "", ...wanted).childNodes);
  for (const [key, node] of old) if (!next.has(key)) node.remove();
  let place = parent.firstChild;
  for (const [key, model] of next) {
    const node = old.get(key) ?? model;
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
    if (!node.isEqualNode(model)) update(node, model);
  }
}

function byKey(nodes) {
  const [found, counts] = [new Map(), new Map()];
  for (const node of nodes) {
    const key = `${node.nodeName} ${node.dataset?.key}`;
    counts.set(key, (counts.get(key) ?? 0) + 1);
    found.set(`${counts.get(key)} ${key}`, node);
  }
  return found;
}

function update(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) node.setAttribute(name, value);
  patch(node, ...model.childNodes);
}

// On a narrow screen the headings are hidden, and each cell shows its own.
export function patchRows(body, rows) {
  const headings = body.closest("table").tHead.rows[0].cells;
  for (const row of rows) {
    [...row.cells].forEach((cell, index) => withData(cell, { label: headings[index].textContent }));
  }
  patch(body, ...rows);
}
