// Lag and throughput since the page was opened.

import { NONE, byId, setText, span } from "./words.js";

/** @import { Job } from "./job" */
/** @typedef {{ time: number, value: number }} Point */
/** @typedef {{ offset: number, storedAt: number, perSecond: number | null }} Pace */

const KEPT_MS = 600_000;
const SHORTEST_AXIS_MS = 30_000;
const WIDTH = 300;
const HEIGHT = 60;
/** A change of the decoding moves offsets on by a trillion, which is no throughput. */
const LARGEST_STEP = 1e11;

class Chart {
  /** @type {Point[]} */
  points = [];

  /** @param {string} id
   * @param {(value: number) => string} toWords
   * @param {number} leastTop So that small wobbles do not fill the chart. */
  constructor(id, toWords, leastTop) {
    this.figure = byId(id);
    this.toWords = toWords;
    this.leastTop = leastTop;
  }

  /** @param {number} time
   * @param {number | null} value */
  add(time, value) {
    setText(this.figure.querySelector("strong"), value === null ? NONE : this.toWords(value));
    if (value === null) return setText(this.figure.querySelector("p"), "Known after the next snapshot");
    this.points = [...this.points.filter((point) => point.time < time && time - point.time < KEPT_MS), { time, value }];

    const covered = time - this.points[0].time;
    const axis = Math.max(covered, SHORTEST_AXIS_MS);
    const peak = Math.max(...this.points.map((point) => point.value));
    const top = Math.max(peak * 1.15, this.leastTop);
    const x = (/** @type {number} */ at) => (WIDTH * (at - this.points[0].time)) / axis;
    const line = this.points.map((point) => `${x(point.time)},${HEIGHT * (1 - point.value / top)}`).join(" ");
    this.figure.querySelector("polyline")?.setAttribute("points", line);
    this.figure.querySelector("path")?.setAttribute("d", `M0,${HEIGHT} ${line} ${x(time)},${HEIGHT}Z`);
    setText(this.figure.querySelector("p"), `At most ${this.toWords(peak)} in the last ${span(covered)}`);
  }
}

const lag = new Chart("lag", span, 10_000);
const throughput = new Chart("throughput", (rate) => rate.toLocaleString("en", { maximumSignificantDigits: 3 }), 1);

/** @type {Map<string, Pace>} */
let paces = new Map();

/** Positions move only with a snapshot, so each shard's pace is measured between two of its subtask's.
 * @param {Job} job */
function recordsPerSecond(job) {
  const subtasks = new Map(job.subtasks.map((subtask) => [subtask.subtask, subtask]));
  const before = paces;
  paces = new Map();
  for (const shard of job.shards) {
    const key = `${job.generation}/${shard.stream}/${shard.shard}`;
    const owner = subtasks.get(shard.owner ?? -1);
    const storedAt = job.time - (owner?.snapshot_age_ms ?? 0);
    const last = before.get(key);
    const pace = { offset: shard.next_offset, storedAt, perSecond: owner?.state === "live" ? null : 0 };
    if (last && pace.perSecond === null) {
      const step = pace.offset - last.offset;
      const seconds = (storedAt - last.storedAt) / 1000;
      if (seconds < 0.5) Object.assign(pace, last);
      else if (step >= 0 && step < LARGEST_STEP) pace.perSecond = step / seconds;
    }
    paces.set(key, pace);
  }
  const known = [...paces.values()].flatMap((pace) => pace.perSecond ?? []);
  return known.length > 0 ? known.reduce((sum, rate) => sum + rate) : null;
}

/** @param {Job} job */
export function showCharts(job) {
  lag.add(job.time, job.lag_seconds === null ? null : job.lag_seconds * 1000);
  throughput.add(job.time, recordsPerSecond(job));
}
