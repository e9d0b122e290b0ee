// Sessions that check in an editor what the console also has: Python frames, fatal errors and summaries.
const assert = require("node:assert/strict");

module.exports = {
  // Two ranks of gives_up.py.
  async script(editor, launch) {
    await editor.begin("launch", launch);
    assert.equal((await editor.stopOf(2)).description, "MPI_Abort");
    await editor.isAt(2, "gives_up.py", "world.Abort");
    const names = (await editor.frames(2)).map((frame) => frame.name);
    assert.deepEqual(names, ["MPI_Abort", "exchange", "<module>"]);
    const frame = await editor.frame(2);
    const locals = await editor.scope(frame, "Locals");
    const { total, turned, world } = await editor.members(locals);
    assert.deepEqual([total.value, turned.type, turned.indexedVariables], ["-3", "ndarray", 6]);
    assert.match(world.value, /Intracomm>$/);
    const cell = (await editor.members(turned))["[2, 1]"];
    assert.deepEqual([cell.value, await editor.evaluate(cell.evaluateName, frame)], ["4.0", "4.0"]);
    await assert.rejects(editor.evaluate("grid.sum()", frame), /Python is not run here/);
    await assert.rejects(editor.evaluate("nothing", frame, "hover"), /no variable of the script/);
    await assert.rejects(editor.set(locals, "total", "1"), /cannot be set/);

    await editor.isAt(1, "gives_up.py", "world.Recv");
    const all = await editor.variables(frame, "All ranks");
    assert.equal((await editor.members(all.grid))["[0, 0]"].value, "[0] 2.0  [1] 3.0");
    assert.equal(await editor.type("total", frame), "[0-1] -3");
    await editor.move("continue", 2);
    await editor.endsWith(4);
  },

  // The only rank ends with the error `name`, at the line of `file` that holds `text`.
  async fatalError(editor, launch, [name, file, text]) {
    await editor.begin("launch", launch);
    assert.equal((await editor.stopOf(1)).reason, "exception");
    assert.equal((await editor.ask("exceptionInfo", { threadId: 1 })).exceptionId, name);
    await editor.isAt(1, file, text);
    await editor.move("continue", 1);
    await editor.until(() => editor.isTerminated);
    assert(editor.exitCode > 0);
    await editor.leave();
  },

  // Six ranks of ticker.c.
  async summary(editor, launch) {
    await editor.begin("launch", launch, () => editor.breakAt("ticker.c", "ticks = count"));
    await editor.allAt("ticker.c", "ticks = count");
    const frame = await editor.frame(1);
    const all = await editor.scope(frame, "All ranks");
    await editor.members(all);
    const summary = "[0-5] 6 values: least -2 on rank 5, greatest 13 on rank 0";
    assert.equal(await editor.set(all, "count", "13 - 3 * rank"), summary);
    const { count } = await editor.members(all);
    assert.deepEqual([count.value, (await editor.members(count))["[3]"].value], [summary, "4"]);
    const answer = await editor.type("print rank == 2 ? 0.0 / 0.0 : 1.0 / (rank + 1)", frame);
    assert.match(answer, /^\[0-5\] +6 values: least 0.16+\d+ on rank 5, greatest 1 on rank 0, NaN on rank 2$/m);
    await editor.leave();
  },

  // Two ranks of pending.c, under --check.
  async pending(editor, launch) {
    await editor.begin("launch", launch, () => editor.breakAt("pending.c", "MPI_Wait"));
    await editor.allAt("pending.c", "MPI_Wait");
    const answer = await editor.type("pending", await editor.frame(1));
    assert.match(answer, /^rank 1 has begun +MPI_Irecv, from rank 0, tag 7 +main +pending.c:11$/m);
    assert.match(answer, /^rank 0 has begun +MPI_Ibarrier +main +pending.c:13$/m);
    await editor.leave();
  },

  // One rank of ticker.c, under any gdb and in any locale.
  async sameAnswers(editor, launch) {
    const logPoint = { at: "count = tick(count)", logMessage: "wärme {count}" };
    await editor.begin("launch", launch, () => editor.breakAt("ticker.c", "ticks = count", logPoint));
    await editor.isAt(1, "ticker.c", "ticks = count");
    const frame = await editor.frame(1);
    const locals = await editor.scope(frame, "Locals");
    assert.equal((await editor.members(locals)).count.value, "0");
    assert.equal(await editor.set(locals, "count", "41"), "41");
    await assert.rejects(editor.evaluate("nothing", frame), { message: 'No symbol "nothing" in current context.' });
    assert.equal(await editor.type("print nothing", frame), '[0] No symbol "nothing" in current context.');
    assert.equal(await editor.type('"wärme"', frame), '[0] "wärme"');
    await editor.move("next", 1);
    await editor.isAt(1, "ticker.c", "return count + 1");
    await editor.move("stepOut", 1);
    await editor.isAt(1, "ticker.c", "count = tick(count)");
    await editor.breakAt("ticker.c");
    await editor.type("set var done = 1", await editor.frame(1));
    await editor.move("continue", 1);
    await editor.endsWith(0);
    assert.match(editor.output.console, /^\[0\] wärme 0$/m);
  },
};
