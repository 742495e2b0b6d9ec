// The job's page in Chromium, served by the real binary. tests/browser/run.sh runs this.

import assert from "node:assert/strict";
import { exec, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { createServer, request as forward } from "node:http";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { after, afterEach, before, test } from "node:test";
import { promisify } from "node:util";

const { SHARDMUX, CHROMIUM, PLAYWRIGHT, PICTURES } = process.env;
const { chromium } = createRequire(import.meta.url)(PLAYWRIGHT);
const MARKUP = '<img src=x onerror="document.title=1">';
const folder = mkdtempSync(join(tmpdir(), "page-"));
const children = [];
let browser, demo, endpoint, demoPage;

const variables = () => ({
  AWS_ENDPOINT_URL: endpoint ?? "http://127.0.0.1:1",
  AWS_REGION: "us-east-1",
  AWS_ACCESS_KEY_ID: "test",
  AWS_SECRET_ACCESS_KEY: "test",
  AWS_EC2_METADATA_DISABLED: "true",
});

function start(words, settings = {}) {
  const config = join(mkdtempSync(join(folder, "settings-")), "job.json");
  writeFileSync(config, JSON.stringify({ source: { streams: ["orders"] }, snapshots: { interval: "500ms" }, ...settings }));
  const child = spawn(SHARDMUX, [...words.split(" "), "--config", config], { cwd: folder, env: variables() });
  let output = "";
  for (const pipe of [child.stdout, child.stderr]) {
    pipe.on("data", (data) => {
      output += data;
      child.emit("output");
    });
  }
  child.says = async (pattern) => {
    while (!pattern.test(output)) await once(child, "output", { signal: AbortSignal.timeout(30_000) });
    return output.match(pattern)[1];
  };
  children.push(child);
  return child;
}

async function kinesis(operation, request) {
  const authorization = "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/kinesis/aws4_request";
  const headers = { authorization, "x-amz-target": `Kinesis_20131202.${operation}` };
  assert.ok((await fetch(endpoint, { method: "POST", headers, body: JSON.stringify(request) })).ok);
}

async function open(url, options = {}) {
  const page = await browser.newPage({ viewport: { width: 1100, height: 760 }, ...options });
  page.faults = [];
  page.on("pageerror", (error) => page.faults.push(error.message));
  page.on("console", (message) => message.type() === "error" && page.faults.push(message.text()));
  page.on("request", (request) => request.url().startsWith(url) || page.faults.push(request.url()));
  page.says = (id, text) => page.locator(`#${id}`).filter({ hasText: text }).waitFor();
  page.picture = (name) => page.screenshot({ path: join(PICTURES, `${name}.png`), fullPage: true });
  await page.goto(url);
  return page;
}

const adminPage = async (child) => `http://${await child.says(/listens on (\S+)[^]*its state is in/)}/`;

before(async () => {
  const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];
  browser = await chromium.launch({ executablePath: CHROMIUM, args });
  demo = start("demo --serve");
  children.pop();
  endpoint = await demo.says(/AWS_ENDPOINT_URL=(\S+)/);
  demoPage = await demo.says(/page is at (\S+)/);
});

afterEach(async () => {
  await Promise.all(browser.contexts().map((context) => context.close()));
  children.splice(0).forEach((child) => child.kill("SIGKILL"));
});

after(async () => {
  demo.kill();
  await browser.close();
  rmSync(folder, { recursive: true, maxRetries: 5 });
});

test("a healthy job shows its throughput, and a reshard without a reload", async () => {
  const page = await open(demoPage);
  await page.says("headline", "The job is well");
  await page.says("throughput", /At most [1-9]/);
  await kinesis("SplitShard", { StreamName: "orders", ShardToSplit: "shardId-000000000000", NewStartingHashKey: `${2n ** 125n}` });
  await page.says("shards", /from 0.*into 4, 5/);
  await page.picture("healthy");
  assert.deepEqual(page.faults, []);
});

test("a stalled job names its cause, and keys and replies stay text", async () => {
  const sink = createServer((request, reply) => {
    const isPoison = request.url.includes("onerror");
    reply.writeHead(isPoison ? 422 : request.url.includes("/customer-7/") ? 500 : 200).end(MARKUP);
  }).listen(0, "127.0.0.1");
  await once(sink.unref(), "listening");
  await kinesis("PutRecord", { StreamName: "orders", PartitionKey: MARKUP, Data: "e30=" });
  const settings = { state: "stalled", dmux: { sideline: { sidelineResponseCodes: [422] } }, source: { streams: ["orders"], lineage: "ignore" } };
  const url = await adminPage(start(`run --admin 127.0.0.1:0 --sink http://127.0.0.1:${sink.address().port}`, settings));

  const page = await open(url, { colorScheme: "dark" });
  await page.says("headline", "The job has 2 problems");
  await page.says("problems", `status 500 (${MARKUP}) on key "customer-7"`);
  await page.says("problems", "shardmux sideline replay --all");
  await page.says("parked", `status 422 (${MARKUP})`);
  assert.equal(await page.locator("#parked td").first().textContent(), MARKUP);
  assert.equal(await page.locator("img").count(), 0);
  await page.picture("stalled-dark");

  const phone = await open(url, { viewport: { width: 360, height: 740 }, isMobile: true });
  await phone.says("headline", "2 problems");
  assert.equal(await phone.evaluate(() => document.documentElement.scrollWidth), 360);
  const rightEdges = await phone.locator("td").evaluateAll((cells) => cells.map((cell) => cell.getBoundingClientRect().right));
  assert.ok(rightEdges.length > 10 && Math.max(...rightEdges) <= 360);
  await phone.picture("stalled-phone");
  const background = (shown) => shown.evaluate(() => getComputedStyle(document.body).backgroundColor);
  assert.notEqual(await background(page), await background(phone));
  assert.deepEqual([...page.faults, ...phone.faults], []);
});

test("a command that is pasted in another folder replays the parked key", async () => {
  let isFixed = false;
  const sink = createServer((request, reply) => reply.writeHead(!isFixed && request.url.includes("/customer-3/") ? 422 : 200).end());
  await once(sink.listen(0, "127.0.0.1").unref(), "listening");
  const settings = { state: "it's pasted", dmux: { sideline: { sidelineResponseCodes: [422] } } };
  const page = await open(await adminPage(start(`run --admin 127.0.0.1:0 --sink http://127.0.0.1:${sink.address().port}`, settings)));
  await page.says("problems", "1 key parked");
  isFixed = true;
  const env = { ...variables(), PATH: dirname(SHARDMUX) };
  await promisify(exec)(await page.locator("#problems code").last().textContent(), { cwd: tmpdir(), env });
  await page.says("headline", "The job is well");
});

test("a stream that is always throttled becomes a problem, and its lag grows", async () => {
  let isThrottled = false;
  const proxy = createServer((request, reply) => {
    if (isThrottled && request.headers["x-amz-target"].endsWith("GetRecords")) {
      return reply.writeHead(400).end('{"__type": "ProvisionedThroughputExceededException"}');
    }
    const relay = (answer) => answer.pipe(reply.writeHead(answer.statusCode, answer.headers));
    request.pipe(forward(endpoint, { method: "POST", headers: request.headers }, relay).on("error", () => reply.destroy()));
  });
  await once(proxy.listen(0, "127.0.0.1").unref(), "listening");
  const flags = `--admin 127.0.0.1:0 --sink null --endpoint-url http://127.0.0.1:${proxy.address().port}`;
  const page = await open(await adminPage(start(`run ${flags}`, { state: "throttled" })));
  page.setDefaultTimeout(60_000);
  await page.says("shards", "caught up");
  isThrottled = true;
  await page.says("problems", /throttled.*--consumer/s);
  await page.says("summary", /at most [2-5]\d s behind/);
  await page.picture("throttled");
});

test("one death is a notice, and three are a problem", async () => {
  const run = async () => {
    const child = start("run --sink null", { state: "crashing" });
    await child.says(/(its state is in)/);
    return child;
  };
  let job = await run();
  const page = await open(await start("status --web 127.0.0.1:0", { state: "crashing" }).says(/page is at (\S+)/));
  for (let deaths = 1; deaths <= 3; deaths++) {
    job.kill("SIGKILL");
    job = await run();
    await page.says("notices", "died or failed");
    if (deaths === 1) await page.says("headline", "The job is well");
  }
  await page.says("problems", "died three or more times in ten minutes");
  await page.picture("crash-loop");
});

test("a dead member shows, and so do a store out of reach and a server that has gone", async () => {
  const settings = { state: "fleet", subtask: { index: "any", parallelism: 2 }, fleet: { heartbeat: "1s" } };
  const members = [start("run --sink null", settings), start("run --sink null", settings)];
  await members[0].says(/(its state is in)/);
  const server = start("status --web 127.0.0.1:0", settings);
  const page = await open(await server.says(/page is at (\S+)/));
  await page.locator("#members tr").nth(1).waitFor();
  await page.says("headline", "The job is well");
  await page.picture("fleet");

  members[0].kill("SIGKILL");
  await page.locator("#members tr").nth(1).waitFor({ state: "detached" });
  await page.says("members", "0, 1");
  members[1].kill("SIGKILL");
  await page.says("problems", "shardmux run --subtask-index any --parallelism 2");
  await page.says("subtasks", "silent");
  await page.picture("dead-member");

  renameSync(join(folder, "fleet"), join(folder, "moved"));
  writeFileSync(join(folder, "fleet"), "");
  await page.says("verdict", /This data is stale.*Cannot list fleet/s);
  await page.picture("stale");
  server.kill();
  await page.says("verdict", "does not answer");
});

test("a thousand shards are shown in parts, and can be reached by keyboard", async () => {
  await kinesis("CreateStream", { StreamName: "wide", ShardCount: 1000 });
  const settings = { state: "wide", source: { streams: ["wide"], poll_interval: "5s" } };
  const page = await open(await adminPage(start("run --admin 127.0.0.1:0 --sink null", settings)));
  await page.says("shard-count", "100 of 1,000 shards");
  const tabTo = async (id) => {
    for (let presses = 0; (await page.evaluate(() => document.activeElement.id)) !== id; presses++) {
      assert.ok(presses < 10, `${id} cannot be reached`);
      await page.keyboard.press("Tab");
    }
  };
  await tabTo("filter");
  await page.keyboard.type("000999");
  await page.says("shard-count", /^1 of/);
  await page.keyboard.press("Control+A");
  await page.keyboard.press("Backspace");
  await tabTo("more");
  await page.keyboard.press("Enter");
  await page.says("shard-count", "400 of");
  assert.deepEqual(page.faults, []);
});
