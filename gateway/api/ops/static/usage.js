// The usage view: a stacked bar for each day or hour, and the totals under it. Times are in UTC.

import { get } from "./api.js";
import { byId, element, number, shape, table } from "./dom.js";

const REFRESH_MS = 30_000;
const SECONDS = { "1h": 3600, "1d": 86_400 };
const COLOURS = 5; // all further keys or models share one more
const ROWS_SHOWN = 100;
const COUNTS = ["num_model_requests", "input_tokens", "input_cached_tokens", "output_tokens"];

let latest = 0;

export async function showUsage() {
  if (byId("usage-view").hidden || document.hidden) return;
  const [count, width] = byId("period").value.split(" ");
  const [group, turn] = [byId("grouping").value, ++latest];
  const start = (Math.floor(Date.now() / 1000 / SECONDS[width]) - count + 1) * SECONDS[width];
  const starts = Array.from({ length: count }, (_, place) => start + place * SECONDS[width]);
  const query = { start_time: start, bucket_width: width, limit: count, group_by: group };
  let cards;
  try {
    const kinds = await Promise.all(["completions", "embeddings"].map((kind) => read(kind, query)));
    const results = kinds.flat().map((result) => ({ ...result, name: result[group] }));
    const totals = totalsOf(results);
    cards = totals.length
      ? [chartCard(results, totals, starts, width), tableCard(totals, group)]
      : [note("There is no usage in this period.")];
  } catch (error) {
    cards = [note(`Usage cannot be shown. ${error.message}`)];
  }
  if (turn === latest) byId("usage").replaceChildren(...cards);
}

async function read(kind, query) {
  const results = [];
  for (let page = ""; page !== null; ) {
    const reply = await get(`v1/organization/usage/${kind}?${new URLSearchParams({ ...query, page })}`);
    for (const { start_time: start, results: found } of reply.data) {
      for (const result of found) results.push({ ...result, start });
    }
    page = reply.next_page;
  }
  return results;
}

const tokensOf = (result) => result.input_tokens + result.output_tokens;
const note = (text) => element("section", { class: "card" }, element("p", {}, text));

// The heaviest comes first.
function totalsOf(results) {
  const totals = new Map();
  for (const result of results) {
    const total = totals.get(result.name) ?? { name: result.name };
    for (const name of COUNTS) total[name] = (total[name] ?? 0) + result[name];
    totals.set(result.name, total);
  }
  return [...totals.values()].sort((one, other) => tokensOf(other) - tokensOf(one));
}

function chartCard(results, totals, starts, width) {
  const names = totals.slice(0, COLOURS).map(({ name }) => name);
  const stacks = new Map(starts.map((start) => [start, Array(COLOURS + 1).fill(0)]));
  for (const result of results.filter(({ start }) => stacks.has(start))) {
    const series = names.indexOf(result.name);
    stacks.get(result.start)[series < 0 ? COLOURS : series] += tokensOf(result);
  }
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const peak = Math.max(...[...stacks.values()].map(sum));
  const label = (start) => new Date(1000 * start).toISOString().slice(0, width === "1d" ? 10 : 16).replace("T", " ");
  const bars = [...stacks].flatMap(([start, stack], place) =>
    stack.flatMap((tokens, series) => {
      if (!tokens) return [];
      const [y, height] = [1 - sum(stack.slice(0, series + 1)) / peak, tokens / peak];
      const title = `${label(start)}, ${names[series] ?? "all others"}: ${number(tokens)} tokens`;
      const box = { class: `series-${series}`, x: place + 0.1, width: 0.8, y, height };
      return shape("rect", box, shape("title", {}, title));
    }),
  );
  const title = `Tokens ${width === "1d" ? "a day" : "an hour"}`;
  const frame = { viewBox: `0 0 ${starts.length} 1`, preserveAspectRatio: "none", role: "img", "aria-label": title };
  const inAll = `${number(sum(totals.map(tokensOf)))} in all`;
  const ends = [label(starts[0]), `${label(starts.at(-1))} UTC`].map((text) => element("span", {}, text));
  return element(
    "figure",
    { class: "card" },
    element("figcaption", {}, element("span", {}, `${title}, peak ${number(peak)}`), element("strong", {}, inAll)),
    shape("svg", frame, ...bars),
    element("small", {}, ...ends),
  );
}

function tableCard(totals, group) {
  const rows = totals.slice(0, ROWS_SHOWN).map((total, place) => [
    element("span", { class: `series-${Math.min(place, COLOURS)}` }, total.name),
    ...COUNTS.map((name) => number(total[name])),
  ]);
  const heads = [group === "model" ? "Model" : "Key", "Requests", "Input", "Cached", "Output"];
  const rest = totals.length - rows.length;
  const more = rest ? [element("p", {}, `For the other ${number(rest)}, run headrace usage.`)] : [];
  return element("section", { class: "card", tabindex: 0 }, table("usage", heads, rows), ...more);
}

for (const id of ["period", "grouping"]) byId(id).addEventListener("change", showUsage);
document.addEventListener("visibilitychange", showUsage);
setInterval(showUsage, REFRESH_MS);
