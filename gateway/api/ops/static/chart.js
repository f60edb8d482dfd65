// A small line chart of the last two minutes.

import { element, shape } from "./dom.js";

const SPAN_MS = 120_000;
const [WIDTH, HEIGHT] = [240, 60];

export class Chart {
  #points = [];
  #latest = element("strong", {}, "–");
  #scale = element("small");
  #line = shape("path");
  #format;

  constructor(title, format) {
    this.#format = format;
    const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true };
    const caption = element("figcaption", {}, element("span", {}, title), this.#latest);
    this.figure = element("figure", { class: "card" }, caption, shape("svg", frame, this.#line), this.#scale);
  }

  // A value of null is a gap: there was nothing to measure.
  add(time, value) {
    this.#points = [...this.#points.filter((point) => time - point.time < SPAN_MS), { time, value }];
    const values = this.#points.map((point) => point.value).filter((known) => known !== null);
    const peak = Math.max(0, ...values);
    const steps = this.#points.map((point, index) => {
      if (point.value === null) return "";
      const x = WIDTH * (1 - (time - point.time) / SPAN_MS);
      const y = HEIGHT * (1 - point.value / (peak || 1));
      const isJoined = (this.#points[index - 1]?.value ?? null) !== null;
      return isJoined ? `L${x},${y}` : `M${x},${y}h0`;
    });
    this.#line.setAttribute("d", steps.join(""));
    this.#latest.textContent = value === null ? "–" : this.#format(value);
    this.#scale.textContent = `Last 2 minutes${values.length ? `, peak ${this.#format(peak)}` : ""}`;
  }
}
