// Asks for the job's status again and again, and says first whether all is well. The server decides what is a problem.

import { showCharts } from "./charts.js";
import { showShards, showTables, watchControls } from "./tables.js";
import { byId, clock, counted, element, sentence, setText, showAll, span } from "./words.js";

/** @import { Job } from "./job" */

const REFRESH_MS = 2000;
const PATIENCE_MS = 12_000;
/** Data of this age counts as stale, also while an answer may still come. */
const STALE_MS = 7000;
/** A job without problems is said to be behind from this lag on. */
const BEHIND_SECONDS = 60;

/** @type {{ job: Job, receivedAt: number } | null} */
let last = null;
/** Why the last request failed. */
let failure = "";

/** @param {string} tone
 * @param {string} headline
 * @param {string} summary */
function sayVerdict(tone, headline, summary) {
  byId("verdict").dataset.tone = tone;
  setText(byId("headline"), headline);
  setText(byId("summary"), summary);
  document.title = `${headline} · shardmux`;
}

function showVerdict() {
  if (!last) {
    if (failure) sayVerdict("slow", "The job's state is unknown", failure);
    return;
  }
  const { job, receivedAt } = last;
  const age = Date.now() - receivedAt;
  const isStale = failure !== "" || age > STALE_MS;
  byId("known").classList.toggle("stale", isStale);
  setText(byId("freshness"), `Updated ${span(age)} ago`);
  if (isStale) return sayVerdict("slow", "This data is stale", `${failure || "No answer has come."} What follows is ${span(age)} old.`);

  const open = counted(job.shards.filter((shard) => !shard.ended).length, "shard");
  const watermark = job.watermark === null ? "no watermark yet" : `watermark ${clock(job.watermark, job.time)}`;
  const lag = span((job.lag_seconds ?? 0) * 1000);
  const behind = job.lag_seconds === null ? "lag not known" : `at most ${lag} behind`;
  const summary = `${open}, ${behind}, ${watermark}, generation ${job.generation}.`;
  if (job.problems.length > 0) sayVerdict("bad", `The job has ${counted(job.problems.length, "problem")}`, summary);
  else if ((job.lag_seconds ?? 0) >= BEHIND_SECONDS) sayVerdict("slow", `The job runs, ${lag} behind`, summary);
  else sayVerdict("good", "The job is well", summary);
}

/** @param {Job} job */
function showJob(job) {
  setText(byId("streams"), [...new Set(job.shards.map((shard) => shard.stream))].join(", "));
  showAll(byId("problems"), job.problems, (problem) => {
    const item = element("li");
    item.append(element("p", problem.cause, "cause"), element("p", sentence(problem.remedy)), element("code", problem.command));
    return item;
  });
  byId("problems-section").hidden = job.problems.length === 0;

  // These two warnings repeat a problem.
  const warnings = job.warnings.filter((warning) => !/^\d+ (keys? parked|shards? with no live owner)/.test(warning));
  showAll(byId("warnings"), warnings, (warning) => element("li", sentence(warning)));
  showAll(byId("notices"), job.notices, (notice) => element("li", sentence(notice)));
  showCharts(job);
  showTables(job);
  byId("known").hidden = false;
}

/** The page's address may end in `#token=…`. A browser sends that part to no server, so it reaches no log. */
function authorization() {
  const token = /^#token=(.+)/.exec(location.hash)?.[1];
  return new Headers(token ? { Authorization: `Bearer ${decodeURIComponent(token)}` } : {});
}

async function refresh() {
  try {
    const reply = await fetch("job", { headers: authorization(), signal: AbortSignal.timeout(PATIENCE_MS) });
    const body = await reply.json();
    failure = reply.ok ? "" : sentence(body.error);
    if (reply.ok) last = { job: body, receivedAt: Date.now() };
  } catch {
    failure = "The process that serves this page does not answer. Look with shardmux status.";
  }
  setTimeout(refresh, REFRESH_MS);
  if (last && !failure) showJob(last.job);
  showVerdict();
}

watchControls(() => last && showShards(last.job));
setInterval(showVerdict, 1000);
await refresh();
