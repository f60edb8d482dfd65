// The status view. It asks once a second, and charts the change in the server's counters.

import { get, showTrouble } from "./api.js";
import { Chart } from "./chart.js";
import { byId, duration, element, number, sleep, table } from "./dom.js";

const POLL_MS = 1000;
const ENDED_BATCHES_SHOWN = 10;
const TONES = { ok: "good", ready: "good", completed: "good", failed: "bad", engine_lost: "bad" };
const CALM = ["unloaded"];

const throughput = new Chart("Tokens a second", number);
const firstToken = new Chart("Time to first token", duration);
const gaps = new Chart("Between tokens", duration);
byId("charts").append(throughput.figure, firstToken.figure, gaps.figure);

let before = null;
let [runningBatches, endedBatches] = [[], []];

export async function watchStatus() {
  for (;; await sleep(POLL_MS)) {
    if (document.hidden) continue;
    try {
      const { models, incoming, batches } = await get("status");
      chart(models);
      await noteBatches(batches);
      redraw(byId("models"), [...models.map(modelCard), ...incoming.map(incomingCard)]);
      redraw(byId("batches"), [batchCard([...runningBatches, ...endedBatches])]);
      showTrouble(null);
    } catch (error) {
      before = null;
      showTrouble(error);
    }
  }
}

function redraw(parent, cards) {
  const fresh = element("div", { id: parent.id }, ...cards);
  if (!fresh.isEqualNode(parent)) parent.replaceChildren(...cards);
}

function chart(models) {
  const sum = (read) => models.reduce((total, model) => total + read(model), 0);
  const totals = (name) => [sum((m) => m[name].seconds), sum((m) => m[name].count)];
  const time = performance.now();
  const now = {
    tokens: [sum((model) => model.generated_tokens), time / 1000],
    first: totals("time_to_first_token"),
    gaps: totals("inter_token_latency"),
  };
  const rate = (name, scale) => {
    if (!before) return null;
    const [amount, per] = now[name].map((value, place) => value - before[name][place]);
    return per > 0 && amount >= 0 ? (scale * amount) / per : null;
  };
  throughput.add(time, rate("tokens", 1));
  firstToken.add(time, rate("first", 1000));
  gaps.add(time, rate("gaps", 1000));
  before = now;
}

// The server lists only unfinished batches here, so one that has left the list is looked up.
async function noteBatches(batches) {
  const gone = runningBatches.filter(({ id }) => !batches.some((batch) => batch.id === id));
  runningBatches = batches;
  const asking = gone.slice(0, ENDED_BATCHES_SHOWN).map(({ id }) => get(`v1/batches/${id}`));
  const found = (await Promise.allSettled(asking)).flatMap(({ value }) => value ?? []);
  endedBatches = [...found, ...endedBatches].slice(0, ENDED_BATCHES_SHOWN);
}

function modelCard(model) {
  const workers = model.replicas.map((replica, index) => [
    replica.host ? `${index} on ${replica.host}` : index,
    element("span", {}, badge(replica.state), replica.progress ? ` ${replica.progress}` : ""),
    replica.restarts,
    `${replica.running} of ${replica.slots}`,
    `${Math.round(100 * replica.kv_cache_usage)}%`,
  ]);
  const queues = ["interactive", "bulk"].map((name) => {
    const { waiting, started, queued_tokens: tokens } = model[name];
    return [name, ...[waiting, started, tokens].map(number)];
  });
  return element(
    "section",
    { class: "card" },
    element("h2", {}, element("span", {}, model.name), badge(model.status)),
    table("workers", ["Worker", "State", "Restarts", "Slots", "KV cache"], workers),
    table("queues", ["Class", "Waiting", "Started", "Queued tokens"], queues),
  );
}

function incomingCard({ name, progress }) {
  const title = element("h2", {}, element("span", {}, name), badge("loading"));
  return element("section", { class: "card" }, title, element("p", {}, progress));
}

function batchCard(batches) {
  const rows = batches.map(({ id, status, request_counts: { total, completed, failed } }) => {
    const value = completed + failed;
    const bar = element("progress", { max: total || 1, value, "aria-label": "Rows done" });
    const counts = element("span", {}, bar, `${number(value)} of ${number(total)}`);
    return [element("code", {}, id), badge(status), counts, number(failed)];
  });
  const content = rows.length
    ? table("batches", ["Batch", "State", "Rows", "Failed"], rows)
    : element("p", {}, "No batch is running.");
  return element("section", { class: "card" }, element("h2", {}, "Batches"), content);
}

function badge(state) {
  const tone = CALM.includes(state) ? "" : (TONES[state] ?? "busy");
  return element("span", { class: `badge ${tone}` }, state.replaceAll("_", " "));
}
