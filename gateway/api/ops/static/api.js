// Calls the server. Paths are relative, so the page works under any prefix.

import { byId } from "./dom.js";

// The server said no, so asking again would not help.
export class Refusal extends Error {}

// What a proxy says when it has lost the server.
const GATEWAY_STATUSES = [502, 504];

export async function call(path, { body, ...options } = {}) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Refusal("The API key has a character that no key can have.");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  if (body) headers["content-type"] = "application/json";
  const reply = await fetch(path, { headers, body: JSON.stringify(body), ...options });
  if (reply.ok) return reply;
  if (GATEWAY_STATUSES.includes(reply.status)) throw new Error(`HTTP ${reply.status}`);
  if (reply.status === 401 && !key) throw new Refusal("This server needs an API key. Enter it above.");
  const { error } = await reply.json().catch(() => ({}));
  throw new Refusal(error?.message ?? `The server answered with HTTP ${reply.status}.`);
}

export async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(10_000) })).json();
}

// The payloads of a stream of server-sent events.
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

export function showTrouble(error) {
  const notice = byId("notice");
  const text = !error ? "" : error instanceof Refusal ? error.message : "The server cannot be reached.";
  if (notice.textContent !== text) notice.textContent = text; // or it would be read out again
  notice.hidden = !error;
}
