// A journey through E2B's SDK for Node. It is run in a folder that has the SDK installed.
import assert from "node:assert/strict";
import { mkdtempSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Sandbox, Secret, Template, Volume } from "e2b";

const patient = { requestTimeoutMs: 300_000 };

const context = mkdtempSync(join(process.env.SCRATCH, "context"));
writeFileSync(join(context, "greeting"), "hello");
const template = Template({ fileContextPath: context }).fromBaseImage().copy("greeting", "kept/");
const logs = [];
await Template.build(template, "node", { memoryMB: 512, onBuildLogs: (each) => logs.push(each) });
assert.ok(logs.some((each) => each.message.includes("COPY")));

const volume = await Volume.create("node");
const writer = await Sandbox.create("node", { ...patient, volumeMounts: { "/data": volume } });
await writer.commands.run("cp kept/greeting /data");
assert.equal(await volume.readFile("/greeting"), "hello");
await writer.kill(patient);

const secret = await Secret.create("node-token", "a-value-from-node");
const headers = { Authorization: `Bearer ${Secret.fill("node-token")}` };
const box = await Sandbox.create("node", {
  ...patient,
  metadata: { "who asked": "a&b=c %20 é" },
  network: { allowPublicTraffic: false, rules: { "api.test": [{ transform: { headers } }] } },
});
const query = { metadata: { "who asked": "a&b=c %20 é" } };
const listed = await Sandbox.list({ query }).nextItems();
assert.deepEqual(listed.map((each) => each.sandboxId), [box.sandboxId]);

await box.commands.run("curl -fsS https://api.test/from-node");
await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });
await assert.rejects(box.commands.run("sleep 60", { timeoutMs: 2000 }), { name: "TimeoutError" });

const { promise: seen, resolve } = Promise.withResolvers();
const watch = await box.files.watchDir("kept", resolve);
await box.files.write([{ path: 'kept/a "b"', data: "one" }, { path: "kept/c", data: "two" }]);
assert.equal((await seen).name, 'a "b"');
await watch.stop();
assert.equal(await (await fetch(await box.downloadUrl("kept/c"))).text(), "two");
await assert.rejects(box.files.read("missing"), { name: "FileNotFoundError" });

let shown = "";
const onData = (data) => (shown += Buffer.from(data));
const terminal = await box.pty.create({ cols: 99, rows: 30, onData });
await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /30 99/);

const server = await box.commands.run("python -m http.server", { background: true, timeoutMs: 0 });
await server.disconnect();
await box.commands.run("until curl -s localhost:8000; do sleep 0.2; done");
await box.pause(patient);
assert.equal(await box.isRunning(), false);
await box.connect(patient);
const url = `https://${box.getHost(8000)}/kept/c`;
assert.equal((await fetch(url)).status, 403);
const allowed = await fetch(url, { headers: { "e2b-traffic-access-token": box.trafficAccessToken } });
assert.equal(await allowed.text(), "two");

const [child] = await box.fork(patient);
assert.deepEqual((await child.commands.list()).map((each) => each.pid), [server.pid]);
assert.ok((await box.getMetrics()).at(-1).memUsed > 0);
await Promise.all([child.kill(), box.kill()]);
await assert.rejects(box.getInfo(), { name: "SandboxNotFoundError" });
assert.ok(await Volume.destroy(volume.volumeId));
assert.ok(await Secret.destroy(secret.secretId));
console.log("done");
