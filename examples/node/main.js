// Creates a sandbox, runs a command in it, and deletes it.
const path = require("node:path");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const protos = loader.loadSync(["skerry/v1/sandbox.proto", "skerry/v1/process.proto"], {
  includeDirs: [path.join(__dirname, "../../protos")],
});
const { SandboxService, ProcessService } = grpc.loadPackageDefinition(protos).skerry.v1;

const address = new URL(process.env.SKERRY_URL).host;
const sandboxes = new SandboxService(address, grpc.credentials.createInsecure());
const processes = new ProcessService(address, grpc.credentials.createInsecure());
const key = new grpc.Metadata();
key.set("authorization", `Bearer ${process.env.SKERRY_API_KEY}`);
const call = (method, request) => promisify(sandboxes[method]).call(sandboxes, request, key);

async function run(shell) {
  const { id } = await call("CreateSandbox", {});
  try {
    for await (const event of processes.RunProcess({ sandbox: id, shell }, key)) {
      if (event.stdout) process.stdout.write(event.stdout);
      if (event.stderr) process.stderr.write(event.stderr);
      if (event.exit) process.exitCode = event.exit.code;
    }
  } finally {
    await call("DeleteSandbox", { sandbox: id });
  }
}

run(process.argv.slice(2).join(" ")).catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
