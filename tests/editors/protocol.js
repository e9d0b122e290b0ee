// Sessions with `rankrun dap`. tests/e2e/debugger/editor.rs runs each as `node protocol.js NAME CONFIGURATION`.
const assert = require("node:assert/strict");
const { once } = require("node:events");
const { existsSync } = require("node:fs");
const { Editor, lineOf, source } = require("./client");

const sessions = {
  ...require("./console"),

  // Three ranks of heat.c on two hosts.
  async wholeJob(editor, launch, [first, second]) {
    await editor.begin("launch", launch, async () => {
      const places = await editor.breakAt("heat.c", "int rank = -1", "exchange(&rod)");
      assert.deepEqual(
        places.map(({ verified, line }) => [verified, line]),
        ["int rank = -1", "exchange(&rod)"].map((text) => [true, lineOf("heat.c", text)]),
      );
    });
    await editor.allAt("heat.c", "int rank = -1");
    assert.equal(await editor.reasonOf(1), "breakpoint");
    const names = (await editor.ask("threads")).threads.map((thread) => thread.name);
    assert.deepEqual(names, [`rank 0 on ${first}`, `rank 1 on ${first}`, `rank 2 on ${second}`]);

    await editor.move("continue", 1);
    await editor.allAt("heat.c", "exchange(&rod)");
    await editor.until(() => editor.output.stdout.includes("[0] starting with 64 degrees\n"));
    let main = await editor.frame(3);
    const { rank, rod } = await editor.variables(main);
    assert.deepEqual([rank.value, rank.type, rod.type], ["2", "int", "struct piece"]);
    assert.equal((await editor.members(rod)).left.evaluateName, "rod.left");
    assert.equal(await editor.evaluate("rod.left + size", main), "4");
    await assert.rejects(editor.evaluate("nothing", main, "hover"), /No symbol "nothing"/);

    const all = await editor.variables(main, "All ranks");
    assert.deepEqual([all.size.value, all.rank.value], ["[0-2] 3", "[0] 0  [1] 1  [2] 2"]);
    const heat = (await editor.members(all.rod)).heat;
    assert.equal((await editor.members(heat))["[8]"].value, "[0] 64  [1-2] 0");
    assert.equal(await editor.set(heat, "[4]", "rank * 8"), "[0] 0  [1] 8  [2] 16");
    assert.equal(await editor.type("rod.heat[4] > 0", main), "[0]   0\n[1-2] 1");
    assert.equal(await editor.type("rank", main), "[0] 0\n[1] 1\n[2] 2");
    assert.match(await editor.type("ranks"), /^\[0-2\] .* stopped in main \(heat.c:\d+\)$/);

    await editor.move("next", 3);
    await editor.allAt("heat.c", "local = relax");
    await assert.rejects(editor.scope(main, "Locals"), /moved on/);
    await editor.move("stepIn", 2, true);
    assert.deepEqual(
      (await editor.frames(2)).map((frame) => frame.name),
      ["relax", "main"],
    );
    await editor.isAt(1, "heat.c", "local = relax");
    // Rank 1 takes part from the frame of main that is below its call of relax.
    main = await editor.frame(1);
    assert.equal((await editor.variables(main, "All ranks")).step.value, "[0-2] 0");
    await editor.move("stepOut", 2, true);
    await editor.isAt(2, "heat.c", "local = relax");

    // Only rank 2 stops at this one, and the others are found where they wait for it.
    const logPoint = { at: 'printf("step', logMessage: "total is {total}, 100% \\n" };
    await editor.breakAt("heat.c", { at: "MPI_Allreduce", condition: "rank == 2 && step == 2" }, logPoint);
    await editor.move("continue", 1);
    await editor.isAt(3, "heat.c", "MPI_Allreduce");
    assert.equal(await editor.evaluate("step", await editor.frame(3)), "2");
    assert.match((await editor.frames(1))[0].name, /^MPI_/);
    await editor.stopOf(2);

    // A step that cannot end leaves the editor free, and a later continue does not stop at its end.
    while ((await editor.frames(1))[0].name !== "MPI_Allreduce") {
      await editor.move("continue", 1, true);
      await editor.send("pause", { threadId: 1 });
    }
    await editor.move("next", 1, true);
    await assert.rejects(editor.ask("stackTrace", { threadId: 1 }), /rank 0 is running/);
    assert.equal(await editor.evaluate("rank", await editor.frame(3)), "2");
    await editor.move("continue", 3);
    await editor.endsWith(0);
    assert.equal(editor.output.console.match(/total is [\d.]+, 100% \\n\n/g).length, 5);
    assert.match(editor.output.stdout, /\[0\] step 4: the rod holds 8\d/);
  },

  async crash(editor, launch) {
    await editor.begin("launch", { ...launch, args: ["crash"] });
    assert.equal(await editor.reasonOf(2), "exception");
    await editor.isAt(2, "heat.c", "old = *rod");
    assert.equal((await editor.ask("exceptionInfo", { threadId: 2 })).exceptionId, "SIGSEGV");
    assert.equal(await editor.evaluate("rod", await editor.frame(2)), "0x0");
    assert.match(await editor.evaluate("rod->left", await editor.frame(2)), /^Cannot access memory/);
    await editor.stopOf(1);
    // UCX has a handler that prints the stack and raises the signal again.
    while (!editor.isTerminated) {
      await editor.move("continue", 2);
      await editor.until(() => editor.isTerminated || editor.stops.has(2));
    }
    await editor.endsWith(11);
    assert.match(editor.output.stderr, /rank 1 .*SIGSEGV/);
  },

  // Two ranks of recv_cycle.c.
  async deadlock(editor, launch) {
    await editor.begin("launch", launch);
    const stop = await editor.finding();
    assert.match(stop.text, /^deadlock/);
    await editor.isAt(stop.threadId, "recv_cycle.c", "MPI_Recv(");
    assert.equal((await editor.variables(await editor.frame(stop.threadId), "All ranks")).value.value, "[0] 0  [1] 1");
    assert.match((await editor.ask("exceptionInfo", stop)).description, /rank 1 waits/);
    await editor.leave();
  },

  // Two ranks of two_operations.c, which have left the calls when the mistake is found. They then wait, or have ended.
  async earlierCall(editor, launch) {
    await editor.begin("launch", launch);
    const { threadId } = await editor.finding();
    const calls = await editor.frames(threadId);
    assert.deepEqual(calls.map(({ name, source, line }) => [name, source.path, line]).sort(), [
      ["[0] MPI_Reduce", source("two_operations.c"), lineOf("two_operations.c", "MPI_SUM")],
      ["[1] MPI_Reduce", source("two_operations.c"), lineOf("two_operations.c", "MPI_MAX")],
    ]);
    assert.match((await editor.ask("threads")).threads.at(-1).name, /^rank \d on .*, earlier$/);
    assert.deepEqual((await editor.ask("scopes", { frameId: calls[0].id })).scopes, []);
    if (launch.args) assert.equal(await editor.type("print waits = 0"), "[0-1] 0");
    assert(!editor.isTerminated);
    await editor.move("continue", threadId);
    await editor.endsWith(1);
    assert.match(editor.output.stderr, /different operations/);
  },

  // Four ranks of ticker.c, of which two have a gdb.
  async someRanks(editor, launch) {
    await editor.begin("launch", { ...launch, debugRanks: "1,3", stopOnEntry: true });
    assert.equal(await editor.reasonOf(2), "entry");
    assert.deepEqual([...editor.threadIds], [2, 4]);
    await editor.until(() => ["[0] rank 0", "[2] rank 2"].every((text) => editor.output.stdout.includes(text)));
    assert.match(await editor.type("ranks"), /\[0,2\] .* running, not attached/);

    const breakpoints = [{ name: "tick", hitCondition: "3" }, { name: "absent" }, { name: "tick", condition: "?" }];
    const placed = (await editor.ask("setFunctionBreakpoints", { breakpoints })).breakpoints;
    assert.deepEqual(
      placed.map((breakpoint) => breakpoint.reason),
      [undefined, "pending", "failed"],
    );
    for (const restarts of [true, false]) {
      await editor.move("continue", 2);
      await editor.allAt("ticker.c", "ticks = count");
      assert.equal(await editor.type("print count"), "[1,3] 2");
      if (restarts) {
        await editor.send("restart");
        await editor.allAt("ticker.c", "rank = atoi");
      }
    }
    assert(!editor.isTerminated);

    // The console can attach another rank, which gets the breakpoints, and move it alone.
    await editor.type("ranks 0");
    assert.equal(await editor.reasonOf(1), "pause");
    editor.stops.delete(1);
    await editor.type("continue");
    await editor.isAt(1, "ticker.c", "ticks = count");
    assert.deepEqual((await editor.ask("completions", { text: "print greet", column: 12 })).targets, [
      { label: "greeting" },
    ]);
    await editor.leave();
  },

  // The job must run on after each of these, with a breakpoint left in a function that it calls all the time.
  async goesAway(editor, { how, request, ...configuration }) {
    await editor.begin(request, configuration, () => editor.breakAt("ticker.c", "ticks = count"));
    await editor.stopOf(1);
    await editor.move("continue", 1);
    await editor.allAt("ticker.c", "ticks = count");
    if (how === "disconnect") await editor.send("disconnect", { terminateDebuggee: request === "attach" });
    if (how === "closed") editor.adapter.stdin.end();
    if (how === "killed") editor.adapter.kill("SIGKILL");
    assert.deepEqual(await editor.exited, how === "killed" ? [null, "SIGKILL"] : [0, null]);
  },

  async attach(editor, attach) {
    await editor.begin("attach", attach);
    assert.equal(await editor.reasonOf(2), "pause");
    assert.deepEqual(
      (await editor.ask("threads")).threads.map(({ name }) => name.replace(/ on [^,]*/, "")),
      ["rank 1", "rank 1, thread 2"],
    );
    await editor.ask("setExpression", { expression: "chatty", value: "1", frameId: (await editor.frame(2)).id });
    await editor.move("continue", 2);
    await editor.until(() => editor.output.stdout.includes("[1] tick "));
    // A breakpoint reaches a rank that runs.
    assert((await editor.breakAt("ticker.c", "ticks = count"))[0].verified);
    await editor.isAt(2, "ticker.c", "ticks = count");

    // A command that never ends keeps neither other requests nor a pause waiting.
    const stuck = editor.type("shell touch asleep; exec sleep 1000", await editor.frame(2));
    while (!existsSync("asleep")) await editor.ask("threads");
    await editor.send("pause", { threadId: 2 });
    assert.doesNotMatch(await stuck, /Pause interrupts/);
    editor.stops.clear();
    await editor.send("restart");
    assert.equal(await editor.evaluate("chatty", await editor.frame(2)), "1");
    await editor.leave();
  },

  async containers(editor, launch) {
    await editor.begin("launch", launch, () => editor.breakAt("containers.cpp", "in the worker"));
    await editor.until(() => editor.stops.size > 0);
    const [main, worker] = (await editor.ask("threads")).threads;
    assert.equal(worker.name, `${main.name}, thread 2`);
    assert.equal(await editor.reasonOf(worker.id), "breakpoint");
    assert.equal((await editor.variables(await editor.frame(worker.id))).share.value, "5");

    const frame = (await editor.frames(main.id)).find(({ name }) => name === "main");
    const { grid, weights, ages } = await editor.variables(frame);
    const members = await editor.members(grid);
    assert.deepEqual(Object.keys(members).sort(), ["<anonymous union>", "Base", "cells", "hidden"]);
    assert.equal((await editor.members(members.Base)).inherited.evaluateName, "grid.inherited");
    assert.equal((await editor.members(members["<anonymous union>"])).whole.value, "2");
    assert.equal(members.cells.indexedVariables, 5_000_000);
    const last = await editor.members(members.cells, { filter: "indexed", start: 4_999_998, count: 100 });
    assert.deepEqual(
      Object.values(last).map(({ name, value }) => name + value),
      ["[4999998]0", "[4999999]7"],
    );
    await editor.set(members.cells, "[4999998]", "8");

    assert.equal((await editor.members(ages))['["ada"]'].value, "36");
    const third = (await editor.members((await editor.members(weights))["more..."]))["more..."];
    assert.equal(Object.keys(await editor.members(third)).length, 50);
    assert.equal(await editor.set(third, "[201]", "9"), "9");
    await assert.rejects(editor.set(third, "[201]", "no such"));
    await editor.move("next", worker.id);
    assert.equal(await editor.reasonOf(worker.id), "step");
    await editor.move("continue", main.id);
    await editor.endsWith(0);
  },

  async arrays(editor, launch) {
    await editor.begin("launch", launch, () => editor.breakAt("arrays.f90", "print *"));
    const { field, first, unused } = await editor.variables(await editor.frame(1));
    assert.deepEqual([field.indexedVariables, unused.value], [120_000, "<not allocated>"]);
    const column = await editor.members(field, { filter: "indexed", start: 299, count: 3 });
    assert.deepEqual(
      Object.values(column).map(({ name, value }) => name + value),
      ["(298,1)0", "(-1,2)5", "(0,2)0"],
    );
    await editor.set(field, "(0,2)", "6.5");
    const position = await editor.members((await editor.members(first)).position);
    assert.deepEqual([position["(3)"].value, position["(3)"].evaluateName], ["3", "first%position(3)"]);
    await editor.move("continue", 1);
    await editor.endsWith(0);
    assert.match(editor.output.stdout, /^\[0\] +4 +6.50* +F/);
  },

  async mistakes(editor, launch) {
    editor.adapter.stdin.write('Content-Length: 5\r\n\r\n{"seqnonsense\r\n\r\nContent-Length: 2\r\n\r\n[]');
    await editor.initializeRequest();
    await assert.rejects(editor.send("frobnicate"), /no request "frobnicate"/);
    await assert.rejects(editor.send("next", { threadId: "one" }), /"threadId" is wrong/);
    await assert.rejects(editor.send("next", { threadId: 1 }), /no job/);
    const refused = (fields, why) => assert.rejects(editor.send("launch", { ...launch, ...fields }), why);
    await refused({ program: undefined }, /"program" is missing/);
    await refused({ program: "./absent" }, /absent/);
    await refused({ cwd: "/absent" }, /"cwd" is \/absent/);
    await refused({ options: ["--frobnicate"] }, /--frobnicate/);
    await refused({ debugRanks: 7 }, /--gdb-ranks/);
    await refused({ program: "true" }, /no main to stop at/);
    await assert.rejects(editor.send("attach", { job: 1 }), /no job 1 /);

    // Breakpoints that come before the launch are verified later.
    const [early] = await editor.breakAt("ticker.c", "ticks = count");
    assert(!early.verified && !editor.isTerminated);
    await editor.configurationDoneRequest();
    await editor.send("launch", launch);
    await editor.isAt(1, "ticker.c", "ticks = count");
    assert(editor.breakpoints.get(early.id).verified);
    await refused({}, /has a job already/);
    await assert.rejects(editor.send("variables", { variablesReference: 999 }));
    await assert.rejects(editor.send("stackTrace", { threadId: 999 }), /no thread 999/);
    await assert.rejects(editor.evaluate("ticks\n-gdb-exit", await editor.frame(1)));
    await assert.rejects(editor.type("run"), /cannot be restarted/);
    // gdb cannot leave main, and the rank must not seem to run.
    for (const _ of ["tick", "main"]) {
      await editor.move("stepOut", 1);
      await editor.isAt(1, "ticker.c", "count = tick(count)");
    }
    await editor.send("terminate");
    await editor.endsWith(undefined);
  },

  // The client library's own way to a breakpoint, which orders its requests differently.
  async hitBreakpoint(editor, launch) {
    editor.defaultTimeout = 80_000;
    await editor.hitBreakpoint(launch, { path: source("ticker.c"), line: lineOf("ticker.c", "ticks = count") });
    await editor.leave();
  },

  async withoutDebugger(editor, launch) {
    const stopped = once(editor, "stopped").then(() => assert.fail("a rank has stopped"));
    const script = {
      program: "sh",
      args: ["-c", 'echo "$0 in $PWD is $COLOUR" >&2; exit 3', "a  b"],
      cwd: "/usr",
      env: { COLOUR: "$red" },
      noDebug: true,
    };
    await Promise.race([stopped, editor.begin("launch", { ...launch, ...script }).then(() => editor.endsWith(3))]);
    assert.match(editor.output.stderr, /^\[0\] a {2}b in \/usr is \$red\n/);
  },
};

const [name, configuration, ...hosts] = process.argv.slice(2);
// Node exits with 0 when nothing is left to wait for, as after the adapter's death.
process.exitCode = 1;
sessions[name](new Editor(), JSON.parse(configuration), hosts).then(() => process.exit(0));
