// Markdown as elements. The parser gives only tokens, so no HTML is ever made or read.

import { element } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

const parser = new MarkdownIt({ html: false, breaks: true });
const LINKABLE = /^(https?|mailto):/i;

export function markdown(text) {
  return build(parser.parse(text, {}), document.createDocumentFragment());
}

function build(tokens, root) {
  const open = [root];
  for (const token of tokens.filter((token) => !token.hidden)) {
    const parent = open.at(-1);
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(parent.appendChild(container(token)));
    else if (token.type === "inline") build(token.children, parent);
    else parent.append(leaf(token));
  }
  return root;
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const start = token.attrGet("start");
  const align = token.attrGet("style")?.split(":")[1];
  return element(token.tag, { ...(start && { start }), ...(align && { class: align }) });
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.info.trim().split(/\s/)[0], token.content);
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    case "image": // loading it would send the address, and whatever is in it, to its host
      return link(token.attrGet("src"), token.content || "image");
    default:
      return token.content;
  }
}

function link(href, ...children) {
  if (!LINKABLE.test(href)) return element("span", {}, ...children);
  return element("a", { href, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

function codeBlock(language, code) {
  const head = element("figcaption", {}, element("span", {}, language));
  if (navigator.clipboard) {
    const copy = head.appendChild(element("button", { type: "button" }, "Copy"));
    copy.onclick = () => navigator.clipboard.writeText(code).then(() => (copy.textContent = "Copied"));
  }
  return element("figure", {}, head, element("pre", { tabindex: 0 }, element("code", {}, code)));
}
