// The only way in which the page makes elements. Strings become text nodes, never HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function table(name, heads, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return element("table", { "aria-label": name }, element("thead", {}, row("th", heads)), body);
}

export const number = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const duration = (ms) => (ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000)} s`);

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// `crypto.randomUUID` exists only under HTTPS and on localhost.
export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export const isEnter = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing;

// The same text again would be read out again, and lose its selection.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function button(label, action, attributes = {}) {
  return Object.assign(element("button", { type: "button", ...attributes }, label), { onclick: action });
}

// Plain HTTP to another machine has no clipboard, so there it selects the node that `shown` gives.
export function copyButton(text, shown) {
  const copy = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(text());
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(shown());
      copy.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    setTimeout(() => (copy.textContent = "Copy"), 2000);
  });
  return copy;
}
