// One answer. It is made in the background, so a dropped stream can be read on from its last event.

import { Refusal, call, events } from "./api.js";
import { randomId, sleep } from "./dom.js";

const PAUSE_MS = 1000;
const LAST_EVENTS = ["response.completed", "response.incomplete", "response.failed"];
// These pass by themselves.
const PASSING = ["model_loading", "queue_full", "shutting_down", "engine_stalled"];
const GONE = "The server has been replaced, and no longer has this answer. Press Retry to ask again.";

export class Answer {
  text = "";
  reasoning = "";
  isReconnecting = false;
  refusal = null; // one that is being waited out
  sentAt = performance.now();
  firstAt = null;
  lastAt = null;
  #id = null;
  #lastEvent = -1;
  #stopping = new AbortController();

  get isAccepted() {
    return this.#id !== null;
  }

  // Gives the finished response, or throws a refusal. After `stop`, its result means nothing.
  async run(request, onChange) {
    const { signal } = this.#stopping;
    // With the key, a request whose reply was lost can be sent again, and still runs only once.
    const headers = { "idempotency-key": randomId() };
    const first = { method: "POST", body: { ...request, background: true, stream: true }, headers, signal };
    while (!signal.aborted) {
      try {
        const rest = `v1/responses/${this.#id}?stream=true&starting_after=${this.#lastEvent}`;
        const reply = await (this.#id ? call(rest, { signal }) : call("v1/responses", first));
        [this.isReconnecting, this.refusal] = [false, null];
        for await (const event of events(reply)) {
          if (LAST_EVENTS.includes(event.type)) return event.response;
          if (event.error) throw new Refusal(event.error.message, event.error.code); // after a long load
          this.#note(event);
          onChange();
        }
        this.isReconnecting = true;
      } catch (error) {
        this.isReconnecting = !(error instanceof Refusal);
        this.refusal = this.isReconnecting ? null : error;
        if (this.#id && error.code === "not_found") throw new Refusal(GONE);
        if (this.refusal && !PASSING.includes(error.code)) throw error;
      }
      onChange();
      await sleep(PAUSE_MS);
    }
    return null;
  }

  // It waits for nothing. The server drops a request that loses its connection before it has an id.
  stop() {
    this.#stopping.abort();
    if (this.#id) this.#delete();
  }

  // This also works while the page is being closed. A server that is away must not go on with it later.
  async #delete() {
    for (;;) {
      try {
        return await call(`v1/responses/${this.#id}`, { method: "DELETE", keepalive: true });
      } catch (error) {
        if (error instanceof Refusal) return null;
        await sleep(5 * PAUSE_MS);
      }
    }
  }

  #note(event) {
    this.#lastEvent = event.sequence_number;
    if (event.type === "response.created") this.#id = event.response.id;
    if (event.type === "response.output_text.delta") this.text += event.delta;
    else if (event.type === "response.reasoning_text.delta") this.reasoning += event.delta;
    else return;
    this.lastAt = performance.now();
    this.firstAt ??= this.lastAt;
  }
}
