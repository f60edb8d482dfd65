// The status view. It charts the change in the server's counters from one poll to the next.

import { get } from "./api.js";
import { Chart } from "./chart.js";
import { byId, duration, element, number, setText, table } from "./dom.js";
import { onPoll, server } from "./server.js";

const ENDED_BATCHES_SHOWN = 10;
const TONES = { ok: "good", ready: "good", completed: "good", failed: "bad", engine_lost: "bad" };
const CALM = ["unloaded", "unknown"];

const milliseconds = (seconds) => duration(1000 * seconds);
const totals = ({ seconds, count }) => [seconds, count];
// Each shows the change in one count of a model over the change in another, or else in time.
const charts = new Map([
  [new Chart("Requests a second", number), (model) => [model.requests]],
  [new Chart("Tokens a second", number), (model) => [model.generated_tokens]],
  [
    new Chart("Prompt tokens cached", (share) => `${Math.round(100 * share)}%`),
    ({ prefix_cache: cache }) => [cache.hits, cache.queries],
  ],
  [new Chart("Time to first token", milliseconds), (model) => totals(model.time_to_first_token)],
  [new Chart("Between tokens", milliseconds), (model) => totals(model.inter_token_latency)],
]);
byId("charts").append(...[...charts.keys()].map(({ figure }) => figure));

let before = new Map();
let [runningBatches, endedBatches] = [[], []];

onPoll(() => {
  const { status, heardAt, error } = server;
  const since = heardAt ? `These figures are from ${heardAt.toLocaleTimeString()}` : "There are no figures yet";
  setText(byId("stale"), error ? `${since}, as the server does not give its status.` : "");
  byId("stale").hidden = !error;
  chart(error ? null : status.models);
  if (!status) return;
  noteBatches(status.batches);
  redraw(byId("models"), [...status.models.map(modelCard), ...status.incoming.map(incomingCard)]);
  redraw(byId("batches"), [batchCard([...runningBatches, ...endedBatches])]);
});

function redraw(parent, cards) {
  const fresh = element("div", { id: parent.id }, ...cards);
  if (!fresh.isEqualNode(parent)) parent.replaceChildren(...cards);
}

function chart(models) {
  const [time, now] = [performance.now(), new Map()];
  for (const [one, read] of charts) {
    const sum = (place) => models.reduce((total, model) => total + read(model)[place], 0);
    if (models?.length) now.set(one, [sum(0), read(models[0]).length > 1 ? sum(1) : time / 1000]);
    const isKnown = now.has(one) && before.has(one);
    const [amount, per] = isKnown ? now.get(one).map((value, place) => value - before.get(one)[place]) : [];
    one.add(time, per > 0 && amount >= 0 ? amount / per : null);
  }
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

function badge(known) {
  const state = server.error ? "unknown" : known;
  const tone = CALM.includes(state) ? "" : (TONES[state] ?? "busy");
  return element("span", { class: `badge ${tone}` }, state.replaceAll("_", " "));
}
