// One answer. It is made in the background, so a dropped stream can be read on from its last event.

import { Refusal, call, events } from "./api.js";
import { sleep } from "./dom.js";

const RECONNECT_MS = 120_000;
const LONGEST_PAUSE_MS = 4000;
const LAST_EVENTS = ["response.completed", "response.incomplete", "response.failed"];

export class Answer {
  text = "";
  reasoning = "";
  isReconnecting = false;
  sentAt = performance.now();
  firstAt = null;
  lastAt = null;
  #id = null;
  #lastEvent = -1;
  #stopping = new AbortController();
  #isStopWanted = false;

  // Gives the finished response, or null if it was stopped without the server's word.
  async run(request, onChange) {
    const { signal } = this.#stopping;
    const body = { ...request, background: true, stream: true };
    let reply = await call("v1/responses", { method: "POST", body, signal });
    let pause = 250;
    for (let heardAt = performance.now(); !signal.aborted; ) {
      try {
        const rest = `v1/responses/${this.#id}?stream=true&starting_after=${this.#lastEvent}`;
        reply ??= await call(rest, { signal });
        this.isReconnecting = false;
        for await (const event of events(reply)) {
          [heardAt, pause] = [performance.now(), 250];
          if (LAST_EVENTS.includes(event.type)) return event.response;
          this.#note(event);
          onChange();
        }
      } catch (error) {
        if (error instanceof Refusal) throw error;
      }
      if (signal.aborted) return null;
      if (!this.#id || performance.now() - heardAt > RECONNECT_MS) throw new Error("no connection");
      [reply, this.isReconnecting] = [null, true];
      onChange();
      await sleep(pause);
      pause = Math.min(2 * pause, LONGEST_PAUSE_MS);
    }
    return null;
  }

  // The stream then ends by itself, with the token counts. If the server cannot, closing it does.
  stop() {
    this.#isStopWanted = true;
    if (!this.#id) return;
    call(`v1/responses/${this.#id}/cancel`, { method: "POST" }).catch(() => this.#stopping.abort());
  }

  // This also stops it, and works while the page is being closed.
  discard() {
    if (this.#id) call(`v1/responses/${this.#id}`, { method: "DELETE", keepalive: true }).catch(() => {});
  }

  #note(event) {
    this.#lastEvent = event.sequence_number;
    if (event.type === "response.created") {
      this.#id = event.response.id;
      if (this.#isStopWanted) this.stop();
    }
    if (event.type === "response.output_text.delta") this.text += event.delta;
    else if (event.type === "response.reasoning_text.delta") this.reasoning += event.delta;
    else return;
    this.lastAt = performance.now();
    this.firstAt ??= this.lastAt;
  }
}
