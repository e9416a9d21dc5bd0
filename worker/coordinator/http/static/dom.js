export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that a worker or a model says can become markup.
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}
