// An editor's end of `rankrun dap`: Microsoft's client, and a record of what the adapter has told it.
const assert = require("node:assert/strict");
const { spawn } = require("node:child_process");
const { once } = require("node:events");
const { readFileSync } = require("node:fs");
const path = require("node:path");
const { DebugClient } = require("@vscode/debugadapter-testsupport");

const source = (file) => path.resolve(__dirname, "../programs", file);

function lineOf(file, text) {
  const index = readFileSync(source(file), "utf8")
    .split("\n")
    .findIndex((line) => line.includes(text));
  assert(index >= 0, `${file} has no ${text}`);
  return index + 1;
}

class Editor extends DebugClient {
  output = { stdout: "", stderr: "", console: "" };
  threadIds = new Set();
  // By thread, its last stop. A thread that runs has none.
  stops = new Map();
  breakpoints = new Map();
  exitCode;
  isTerminated = false;

  constructor() {
    super("", "", "rankrun");
    this.adapter = spawn(process.env.RANKRUN, ["dap"], { stdio: ["pipe", "pipe", "inherit"] });
    this.exited = once(this.adapter, "exit");
    this.connect(this.adapter.stdout, this.adapter.stdin);
    // The test's runner shows this if the test fails.
    this.adapter.stdout.on("data", (bytes) => {
      console.log(String(bytes).replace(/Content-Length: \d+\r\n\r\n/g, "\n"));
      this.emit("heard");
    });
    this.on("output", ({ body }) => {
      this.output[body.category] += body.output;
    });
    this.on("thread", ({ body }) => this.threadIds[body.reason === "started" ? "add" : "delete"](body.threadId));
    this.on("breakpoint", ({ body }) => this.breakpoints.set(body.breakpoint.id, body.breakpoint));
    this.on("stopped", ({ body }) => {
      for (const id of body.allThreadsStopped ? this.threadIds : []) this.stops.set(id, { threadId: id });
      this.stops.set(body.threadId, body);
    });
    this.on("continued", ({ body }) =>
      body.allThreadsContinued ? this.stops.clear() : this.stops.delete(body.threadId),
    );
    this.on("exited", ({ body }) => {
      this.exitCode = body.exitCode;
    });
    this.on("terminated", () => {
      this.isTerminated = true;
    });
  }

  async ask(command, args) {
    return (await this.send(command, args)).body;
  }

  async until(condition) {
    while (!condition()) await once(this, "heard");
  }

  // Starts as VS Code does: the configuration goes out while the launch or attach is still on its way.
  async begin(command, args, configure = () => {}) {
    const initialized = once(this, "initialized");
    await this.initializeRequest();
    const configured = initialized.then(configure).then(() => this.configurationDoneRequest());
    await Promise.all([this.send(command, args), configured]);
  }

  // Each place is a text in the file, or a breakpoint with such a text as its `at`.
  async breakAt(file, ...places) {
    const fields = (place) => (typeof place === "string" ? { at: place } : place);
    const breakpoints = places.map(fields).map(({ at, ...rest }) => ({ line: lineOf(file, at), ...rest }));
    return (await this.ask("setBreakpoints", { source: { path: source(file) }, breakpoints })).breakpoints;
  }

  async move(command, threadId, singleThread = false) {
    if (singleThread) this.stops.delete(threadId);
    else this.stops.clear();
    await this.send(command, { threadId, singleThread });
  }

  async stopOf(threadId) {
    await this.until(() => this.stops.has(threadId));
    return this.stops.get(threadId);
  }

  async finding() {
    const find = () => [...this.stops.values()].find((stop) => stop.description === "--check");
    await this.until(find);
    return find();
  }

  // Only the stop that the editor follows has its own reason. The others are pauses that describe it.
  async reasonOf(threadId) {
    const { reason, description } = await this.stopOf(threadId);
    return description?.match(/^Paused on (.*)/)?.[1] ?? reason;
  }

  async frames(threadId) {
    await this.stopOf(threadId);
    return (await this.ask("stackTrace", { threadId })).stackFrames;
  }

  // The frame that an editor opens.
  async frame(threadId) {
    return (await this.frames(threadId)).find((frame) => frame.source);
  }

  // On a busy machine a rank may be paused in MPI on its way to a breakpoint, and is then sent on by itself.
  async allAt(file, text) {
    await this.until(() => this.stops.size > 0);
    const arrive = async (id) => {
      while (/^MPI_/.test((await this.frames(id))[0].name)) await this.move("continue", id, true);
    };
    for (const id of this.threadIds) await arrive(id);
    for (const id of this.threadIds) await this.isAt(id, file, text);
  }

  async isAt(threadId, file, text) {
    const frame = await this.frame(threadId);
    assert.deepEqual([frame.source.path, frame.line], [source(file), lineOf(file, text)], `thread ${threadId}`);
  }

  async members({ variablesReference }, page = {}) {
    const { variables } = await this.ask("variables", { variablesReference, ...page });
    return Object.fromEntries(variables.map((variable) => [variable.name, variable]));
  }

  async scope(frame, name) {
    return (await this.ask("scopes", { frameId: frame.id })).scopes.find((scope) => scope.name === name);
  }

  async variables(frame, scope = "Locals") {
    return this.members(await this.scope(frame, scope));
  }

  async set({ variablesReference }, name, value) {
    return (await this.ask("setVariable", { variablesReference, name, value })).value;
  }

  async evaluate(expression, frame, context = "watch") {
    return (await this.ask("evaluate", { expression, frameId: frame?.id, context })).result;
  }

  type(line, frame) {
    return this.evaluate(line, frame, "repl");
  }

  async leave() {
    await this.disconnectRequest();
    assert.deepEqual(await this.exited, [0, null]);
  }

  async endsWith(code) {
    await this.until(() => this.isTerminated);
    assert.equal(this.exitCode, code);
    await this.leave();
  }
}

module.exports = { Editor, lineOf, source };
