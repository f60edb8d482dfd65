// The chat view.

import { Answer } from "./answer.js";
import { Refusal, get, showTrouble } from "./api.js";
import { byId, duration, element, number } from "./dom.js";
import { markdown } from "./markdown.js";

const [turns, message, model] = ["turns", "message", "model"].map(byId);
const ENDINGS = { cancelled: "stopped", incomplete: "cut off at the token limit" };
const RETRY_MS = 2000;
let history = [];
let answer = null;

export async function listModels() {
  try {
    const { data } = await get("v1/models");
    const chosen = model.value;
    model.replaceChildren(...data.map(({ id }) => element("option", { value: id }, id)));
    if (data.some(({ id }) => id === chosen)) model.value = chosen;
    showTrouble(null);
  } catch (error) {
    showTrouble(error);
    if (!(error instanceof Refusal)) setTimeout(listModels, RETRY_MS);
  }
}

async function send() {
  const text = message.value.trim();
  if (!text || answer) return;
  const [conversation, question] = [history, { role: "user", content: text }];
  const own = (answer = new Answer());
  const view = new AnswerView(own);
  const asked = element("article", { class: "user", "aria-label": "You" }, text);
  message.value = "";
  turns.append(asked, view.article);
  turns.scrollTop = turns.scrollHeight;
  showBusy(true);
  try {
    const request = {
      model: model.value,
      instructions: byId("system").value.trim() || null,
      input: [...conversation, question],
    };
    view.finish(await own.run(request, () => view.drawSoon()));
  } catch (error) {
    view.fail(error instanceof Refusal ? error.message : "The connection to the server is lost.");
  }
  if (own.text) {
    conversation.push(question, { role: "assistant", content: own.text });
  } else if (conversation === history) {
    asked.classList.add("unanswered"); // the model will not see it, so it can be sent again
    message.value ||= text;
  }
  own.discard();
  answer = null;
  showBusy(false);
}

function showBusy(isBusy) {
  const hadFocus = byId("composer").contains(document.activeElement);
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
  if (hadFocus) message.focus();
}

class AnswerView {
  #thoughts = element("div");
  #reasoning = element("details", { hidden: "" }, element("summary", {}, "Reasoning"), this.#thoughts);
  #text = element("div", { class: "markdown" });
  #footer = element("footer", {}, "Waiting for the first token");
  #frame = 0;
  #answer;

  constructor(answer) {
    this.#answer = answer;
    const attributes = { class: "assistant", "aria-label": "The model", "aria-busy": true };
    this.article = element("article", attributes, this.#reasoning, this.#text, this.#footer);
  }

  drawSoon() {
    this.#frame ||= requestAnimationFrame(() => {
      const { isReconnecting, firstAt } = this.#answer;
      const waiting = firstAt ? [] : ["Waiting for the first token"];
      this.#draw(isReconnecting ? ["Reconnecting"] : [...waiting, ...this.#timing()]);
    });
  }

  finish(response) {
    if (response?.error) return this.fail(response.error.message);
    const { firstAt, lastAt } = this.#answer;
    const tokens = response?.usage.output_tokens;
    const facts = this.#timing();
    if (tokens > 1 && lastAt > firstAt) {
      facts.push(`${number((1000 * (tokens - 1)) / (lastAt - firstAt))} tokens/s`);
    }
    if (tokens) facts.push(`${number(tokens)} ${tokens === 1 ? "token" : "tokens"}`);
    this.#draw([...facts, ENDINGS[response?.status ?? "cancelled"]].filter(Boolean));
    this.article.ariaBusy = "false";
  }

  fail(reason) {
    this.#footer.classList.add("bad");
    this.#draw([reason]);
    this.article.ariaBusy = "false";
  }

  #timing() {
    const { sentAt, firstAt } = this.#answer;
    return firstAt ? [`${duration(firstAt - sentAt)} to first token`] : [];
  }

  #draw(facts) {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const { text, reasoning } = this.#answer;
    const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
    this.#reasoning.hidden = !reasoning.trim();
    this.#thoughts.textContent = reasoning.trim();
    replaceChanged(this.#text, [...markdown(text).childNodes]);
    this.#footer.textContent = facts.join(" · ");
    if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
  }
}

// Blocks that are finished stay, and with them any selection or focus.
function replaceChanged(parent, nodes) {
  let kept = 0;
  while (kept < nodes.length && nodes[kept].isEqualNode(parent.childNodes[kept])) kept++;
  while (parent.childNodes.length > kept) parent.lastChild.remove();
  parent.append(...nodes.slice(kept));
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", () => answer?.stop());
byId("clear").addEventListener("click", () => {
  answer?.stop();
  history = [];
  turns.replaceChildren();
  message.focus();
});
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && answer?.stop());
addEventListener("pagehide", () => answer?.discard());
