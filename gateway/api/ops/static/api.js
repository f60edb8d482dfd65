// Calls the server. Paths are relative, so the page works under any prefix.

import { byId } from "./dom.js";

// The server said no. Any other error means that it could not be reached.
export class Refusal extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }
}

// What a proxy says when it has lost the server.
const GATEWAY_STATUSES = [502, 503, 504];
const KEY_CODE = "invalid_api_key";

export async function call(path, { body, headers = {}, ...options } = {}) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Refusal("The API key has a character that no key can have.", KEY_CODE);
  if (key) headers.authorization = `Bearer ${key}`;
  if (body) headers["content-type"] = "application/json";
  const reply = await fetch(path, { headers, body: JSON.stringify(body), ...options });
  if (reply.ok) return reply;
  if (reply.status === 401 && !key) throw new Refusal("This server needs an API key. Enter it above.", KEY_CODE);
  const { error } = await reply.json().catch(() => ({}));
  if (!error?.code && GATEWAY_STATUSES.includes(reply.status)) throw new Error(`HTTP ${reply.status}`);
  throw new Refusal(error?.message ?? `The server answered with HTTP ${reply.status}.`, error?.code);
}

export async function get(path, ms = 10_000) {
  return (await call(path, { signal: AbortSignal.timeout(ms) })).json();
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
