// A question and its answer while that is under way. It goes on when another chat is opened.

import { Answer } from "./answer.js";
import { duration, number } from "./dom.js";

export class Exchange {
  answer = new Answer();
  turn = { role: "assistant", text: "", reasoning: "", facts: [] };
  #asked;
  #former;

  // `asked` is the turns that the answer follows.
  constructor(chat, asked) {
    [this.chat, this.#asked, this.#former] = [chat, asked, chat.turns];
    chat.turns = [...asked, this.turn];
  }

  get input() {
    return this.#asked.filter((turn) => turn.text || turn.images?.length).map(asInput);
  }

  // What to save now, so that a tab which is closed, or crashes, keeps what had come.
  get turnsSoFar() {
    return this.answer.firstAt === null ? this.#former : [...this.#asked, this.#written(null, "stopped")];
  }

  refresh() {
    Object.assign(this.turn, this.#written());
  }

  // Tells whether the answer is kept. If none came, the turns that it was to replace come back.
  end(response, error) {
    this.answer.stop();
    Object.assign(this.turn, this.#written(response, response || error ? null : "stopped"), { error: error?.message });
    const isKept = Boolean(response && !error) || this.answer.firstAt !== null;
    if (!isKept) this.chat.turns = this.#former;
    return isKept;
  }

  #written(response = null, ending = null) {
    const { text, reasoning, sentAt, firstAt, lastAt } = this.answer;
    const facts = firstAt ? [`${duration(firstAt - sentAt)} to first token`] : [];
    const tokens = response?.usage?.output_tokens;
    if (tokens > 1 && lastAt > firstAt) facts.push(`${number((1000 * (tokens - 1)) / (lastAt - firstAt))} tokens/s`);
    if (tokens) facts.push(`${number(tokens)} ${tokens === 1 ? "token" : "tokens"}`);
    if (response?.status === "incomplete") facts.push("cut off at the token limit");
    return { role: "assistant", text, reasoning, facts: ending ? [...facts, ending] : facts };
  }
}

function asInput({ role, text, images = [] }) {
  if (!images.length) return { role, content: text };
  const parts = images.map((url) => ({ type: "input_image", image_url: url }));
  return { role, content: text ? [...parts, { type: "input_text", text }] : parts };
}
