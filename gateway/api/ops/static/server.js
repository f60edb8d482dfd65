// What the server last said of itself. It is asked once a second while the page can be seen.

import { Refusal, get } from "./api.js";
import { byId, setText } from "./dom.js";

const POLL_MS = 1000;
const PATIENCE_MS = 4000;

export const server = {
  status: null, // the latest that came
  heardAt: null,
  error: null, // of the latest attempt
};

const listeners = [];
let wake = () => {};

export const onPoll = (listener) => listeners.push(listener);
export const pollNow = () => wake();

export async function watchServer() {
  document.addEventListener("visibilitychange", pollNow);
  for (;;) {
    if (!document.hidden) await poll();
    await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
  }
}

async function poll() {
  try {
    Object.assign(server, { status: await get("status", PATIENCE_MS), heardAt: new Date(), error: null });
  } catch (error) {
    server.error = error;
  }
  const { error } = server;
  const notice = error instanceof Refusal ? error.message : "The server cannot be reached. The page keeps trying.";
  setText(byId("notice"), error ? notice : "");
  byId("notice").hidden = !error;
  for (const listener of listeners) listener();
}
