// Parked keys, members, subtasks and shards.

import { NONE, byId, clock, counted, element, setText, showAll, span } from "./words.js";

/** @import { Job, Shard } from "./job" */
/** @typedef {string | { text: string, tone?: string }} Cell A cell that is an object may wrap. */

const SHARDS_AT_ONCE = 100;
const PROBLEMS = ["no_live_owner", "store_failing", "sink_failing", "read_failing", "not_checkpointing", "paused"];

const filter = /** @type {HTMLInputElement} */ (byId("filter"));
let mostShards = SHARDS_AT_ONCE;

/** @param {Cell[]} cells */
function row(cells) {
  const made = element("tr");
  for (const cell of cells) {
    if (typeof cell === "string") {
      made.append(element("td", cell));
      continue;
    }
    const long = made.appendChild(element("td", cell.text, "long"));
    if (cell.tone) long.dataset.tone = cell.tone;
  }
  return made;
}

/** Each cell gets its column's name, which a phone shows beside it.
 * @param {string} id
 * @param {Cell[][]} rows */
function showRows(id, rows) {
  const names = [...(byId(id).parentElement?.querySelectorAll("th") ?? [])].map((heading) => heading.textContent ?? "");
  showAll(byId(id), rows, (cells) => {
    const made = row(cells);
    for (const [index, cell] of [...made.children].entries()) cell.setAttribute("data-column", names[index]);
    return made;
  });
}

/** @param {Shard} shard */
function tone(shard) {
  if (PROBLEMS.includes(shard.reason) || shard.stall) return "bad";
  if (shard.ended) return "unknown";
  return shard.reason === "caught_up" ? "good" : "slow";
}

/** @param {string[]} ids */
function shortIds(ids) {
  return [...ids].sort().map((id) => id.replace(/^shardId-0*(?=\d)/, "")).join(", ");
}

/** @param {Job} job */
export function showShards(job) {
  /** @type {Map<string, string[]>} */
  const children = new Map();
  for (const { stream, shard, parents } of job.shards) {
    for (const parent of parents) children.set(`${stream}/${parent}`, [...(children.get(`${stream}/${parent}`) ?? []), shard]);
  }
  const lineage = (/** @type {Shard} */ shard) => {
    const own = children.get(`${shard.stream}/${shard.shard}`);
    const parts = [shard.parents.length > 0 && `from ${shortIds(shard.parents)}`, own && `into ${shortIds(own)}`];
    return parts.filter(Boolean).join("; ") || NONE;
  };

  const wanted = filter.value.trim().toLowerCase();
  const matching = job.shards.filter((shard) => `${shard.stream}/${shard.shard} ${shard.detail}`.toLowerCase().includes(wanted));
  const hasManyStreams = job.shards.some((shard) => shard.stream !== job.shards[0].stream);
  const rows = matching.slice(0, mostShards).map((shard) => [
    hasManyStreams ? `${shard.stream}/${shard.shard}` : shard.shard,
    { text: shard.detail, tone: tone(shard) },
    `${shard.owner ?? NONE}`,
    span(shard.lag_ms),
    span(shard.unsettled_seconds * 1000),
    span(shard.expires_in_ms),
    clock(shard.watermark, job.time),
    lineage(shard),
  ]);
  showRows("shards", rows);
  setText(byId("shard-count"), `${rows.length.toLocaleString("en")} of ${counted(job.shards.length, "shard")}, the worst first.`);
  byId("more").hidden = rows.length === matching.length;
}

/** @param {Job} job */
export function showTables(job) {
  const parked = job.parked.map((parked) => [
    { text: parked.key ?? "(no key)" },
    { text: parked.error },
    parked.stream,
    `${span(job.time - parked.parked_at)} ago`,
  ]);
  const unlisted = job.parked_keys - parked.length;
  showRows("parked", parked);
  setText(byId("parked-more"), unlisted > 0 ? `And ${unlisted} more: see shardmux sideline list.` : "");
  byId("parked-section").hidden = job.parked_keys === 0;

  const members = job.members.map((member) => [member.host, member.id, { text: member.subtasks.join(", ") || "standing by" }]);
  showRows("members", members);
  byId("members-section").hidden = members.length === 0;

  const subtasks = job.subtasks.map((subtask) => [
    `${subtask.subtask}`,
    { text: subtask.state, tone: subtask.state === "live" ? "good" : "bad" },
    `${subtask.shards}`,
    subtask.snapshot_age_ms === null ? NONE : `${span(subtask.snapshot_age_ms)} ago`,
    subtask.idle ? "idle" : clock(subtask.watermark, job.time),
    subtask.member ?? NONE,
  ]);
  showRows("subtasks", subtasks);
  showShards(job);
}

/** @param {() => void} redraw */
export function watchControls(redraw) {
  filter.addEventListener("input", redraw);
  byId("more").addEventListener("click", () => {
    mostShards *= 4;
    redraw();
  });
}
