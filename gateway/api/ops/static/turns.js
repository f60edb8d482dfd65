// Draws a chat's turns, and follows the newest unless the reader has scrolled up.

import { button, byId, copyButton, element, isEnter, setText } from "./dom.js";
import { markdown } from "./markdown.js";

const NEAR_END_PX = 40;
const log = byId("turns");
let views = new Map(); // by turn
let [isFollowing, lastTop] = [true, 0];

export function keepScroll() {
  if (log.clientHeight) log.scrollTop = isFollowing ? log.scrollHeight : lastTop;
}

export function followEnd() {
  isFollowing = true;
  keepScroll();
}

// `actions` has `edit(turn, text)`, `retry(turn)` and `noteChange()`.
export function drawTurns(turns, liveTurn, actions) {
  const viewOf = (turn) => views.get(turn) ?? new (turn.role === "user" ? QuestionView : AnswerView)(turn, actions);
  views = new Map(turns.map((turn) => [turn, viewOf(turn)]));
  const articles = [...views.values()].map(({ article }) => article);
  replaceChanged(log, articles, (one, other) => one === other);
  for (const [turn, view] of views) view.draw?.(turn === liveTurn);
  keepScroll();
}

class QuestionView {
  constructor(turn, actions) {
    const images = turn.images.map((src, place) => element("img", { src, alt: `Image ${place + 1}` }));
    const text = element("div", { class: "bubble", dir: "auto" }, ...images, turn.text);
    const edit = button("Edit", () => this.#edit(turn, actions, edit).focus());
    const footer = element("footer", {}, copyButton(() => turn.text, () => text), edit);
    this.article = element("article", { class: "user", "aria-label": "You" }, text, footer);
    if (turn.edited !== undefined) this.#edit(turn, actions, edit);
  }

  // The turn holds the edited text, which so outlasts a refusal, a reload and a visit to another chat.
  #edit(turn, actions, opener) {
    const before = [...this.article.children];
    const field = element("textarea", { "aria-label": "Your earlier text" });
    field.value = turn.edited ?? turn.text;
    const note = (text) => ((turn.edited = text), actions.noteChange());
    const close = () => (note(undefined), this.article.replaceChildren(...before), opener.focus());
    const send = () => (field.value.trim() || turn.images.length) && actions.edit(turn, field.value.trim());
    field.addEventListener("input", () => note(field.value));
    field.addEventListener("keydown", (event) => {
      if (event.key === "Escape") close();
      else if (isEnter(event)) send();
      else return;
      event.preventDefault();
    });
    const warning = element("span", {}, "This replaces all that follows it.");
    this.article.replaceChildren(field, element("footer", {}, warning, button("Cancel", close), button("Send again", send)));
    return field;
  }
}

class AnswerView {
  #thoughts = element("div");
  #reasoning = element("details", {}, element("summary", {}, "Reasoning"), this.#thoughts);
  #text = element("div", { class: "markdown", dir: "auto" });
  #error = element("p", { class: "bad" });
  #facts = element("span");
  #raw = button("Raw", () => this.#showRaw(this.#raw.ariaPressed !== "true"), { "aria-pressed": false });
  #drawn = null;
  #turn;

  constructor(turn, actions) {
    this.#turn = turn;
    const copy = copyButton(() => turn.text, () => (this.#showRaw(true), this.#text));
    const footer = element("footer", {}, this.#facts, copy, this.#raw, button("Retry", () => actions.retry(turn)));
    const attributes = { class: "assistant", "aria-label": "The model" };
    this.article = element("article", attributes, this.#reasoning, this.#text, this.#error, footer);
  }

  draw(isLive) {
    const { text, reasoning, facts, error } = this.#turn;
    this.article.ariaBusy = String(isLive);
    this.#reasoning.hidden = !reasoning.trim();
    this.#error.hidden = !error;
    setText(this.#reasoning.firstChild, isLive && !text ? "Thinking…" : "Reasoning");
    setText(this.#thoughts, reasoning.trim());
    setText(this.#error, error ?? "");
    setText(this.#facts, facts.join(" · "));
    if (text !== this.#drawn) this.#drawText();
  }

  #showRaw(isRaw) {
    this.#raw.ariaPressed = String(isRaw);
    this.#drawText();
  }

  #drawText() {
    const text = (this.#drawn = this.#turn.text);
    const isRaw = this.#raw.ariaPressed === "true";
    const nodes = isRaw ? [element("pre", { class: "raw" }, text)] : [...markdown(text).childNodes];
    replaceChanged(this.#text, nodes, (one, other) => one.isEqualNode(other));
  }
}

// What has not changed stays, and with it any selection or focus.
function replaceChanged(parent, nodes, isSame) {
  let kept = 0;
  while (kept < nodes.length && isSame(nodes[kept], parent.childNodes[kept])) kept++;
  while (parent.childNodes.length > kept) parent.lastChild.remove();
  parent.append(...nodes.slice(kept));
}

log.addEventListener("scroll", () => {
  if (!log.clientHeight) return; // another view is shown
  // Text that grows before this event arrives must not look like a scroll upward.
  const isNearEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  isFollowing = isNearEnd || (isFollowing && log.scrollTop >= lastTop);
  lastTop = log.scrollTop;
});
new ResizeObserver(keepScroll).observe(log);
