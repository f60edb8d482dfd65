// Markdown as elements. The parser gives only tokens, so no HTML is ever made or read.
// Where Markdown would drop a part of what the model wrote, that part is shown as it was written.

import { copyButton, element } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

// A reference's definition would vanish, and joining texts would lose the backslashes of LaTeX.
const parser = new MarkdownIt({ html: false, breaks: true }).disable(["reference", "text_join"]);
const LINKABLE = /^(https?|mailto):/i;
parser.validateLink = (href) => LINKABLE.test(href); // any other stays as its source

export function markdown(text) {
  const tokens = withoutRaggedTables(parser.parse(text, {}), text.split(/\r\n?|\n/));
  return build(tokens, document.createDocumentFragment());
}

function build(tokens, root) {
  const open = [root];
  for (const token of tokens.filter((token) => !token.hidden)) {
    const parent = open.at(-1);
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(parent.appendChild(container(token)));
    else if (token.type === "inline") build(withLiteralMarks(token.children), parent);
    else parent.append(leaf(token));
  }
  return root;
}

// A table would drop the cells that a row has beyond its header's.
function withoutRaggedTables(tokens, lines) {
  const width = (line) => line.replace(/^[\s>]*\|?|\|\s*$/g, "").split(/(?<!\\)\|/).length;
  const kept = [];
  for (let place = 0; place < tokens.length; place++) {
    const rows = tokens[place].type === "table_open" ? lines.slice(...tokens[place].map) : [];
    if (rows.some((row) => width(row) > width(rows[0]))) {
      kept.push({ type: "code_block", info: "", content: rows.join("\n") });
      while (tokens[place].type !== "table_close") place++;
    } else kept.push(tokens[place]);
  }
  return kept;
}

// The marks in 2*3*4, src/*/a/* and __init__ are no emphasis.
function withLiteralMarks(all) {
  const tokens = all.filter((token) => token.type !== "text" || token.content);
  const opened = [];
  tokens.forEach(({ tag, nesting, markup }, end) => {
    if (tag !== "em" && tag !== "strong") return;
    if (nesting > 0) return opened.push(end);
    const start = opened.pop();
    const textAt = (place) => (tokens[place]?.type === "text" ? tokens[place].content : "");
    const isInWord = /[\w/)\]]$/.test(textAt(start - 1)) || /^[\w/(]/.test(textAt(end + 1));
    const isName = markup === "__" && /^\w+$/.test(textAt(start + 1));
    if (isInWord || isName) tokens[start] = tokens[end] = { type: "text", content: markup };
  });
  return tokens;
}

function container(token) {
  if (token.tag === "a") return link(token, "href");
  const align = token.attrGet("style")?.split(":")[1];
  const value = token.tag === "li" && token.info; // the model's own number
  return element(token.tag, { ...(value && { value }), ...(align && { class: align }) });
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.info.trim(), token.content);
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    case "image": // loading it would send the address, and whatever is in it, to its host
      return link(token, "src", token.content || "image");
    case "text_special":
      return token.markup;
    default:
      return token.content;
  }
}

function link(token, attribute, ...children) {
  const href = token.attrGet(attribute);
  const title = [token.attrGet("title"), href].filter(Boolean).join(": ");
  if (!LINKABLE.test(href)) return element("span", {}, ...children);
  return element("a", { href, title, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

function codeBlock(language, code) {
  const block = element("pre", { tabindex: 0 }, element("code", {}, code));
  const head = element("figcaption", {}, element("span", {}, language), copyButton(() => code, () => block));
  return element("figure", {}, head, block);
}
