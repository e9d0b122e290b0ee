// Tells VS Code how to start `rankrun dap`, and offers configurations for it. The adapter does all the debugging.
const { execFile } = require("node:child_process");
const fs = require("node:fs/promises");
const path = require("node:path");
const { promisify } = require("node:util");
const vscode = require("vscode");

const TYPE = "rankrun";
/** How many of a workspace's files are looked at in the search for its programs. */
const MOST_FILES = 20_000;

/** @param {vscode.ExtensionContext} context */
exports.activate = (context) => {
  const { debug, commands } = vscode;
  const dynamic = vscode.DebugConfigurationProviderTriggerKind.Dynamic;
  context.subscriptions.push(
    debug.registerDebugAdapterDescriptorFactory(TYPE, { createDebugAdapterDescriptor }),
    debug.registerDebugConfigurationProvider(TYPE, { provideDebugConfigurations, resolveDebugConfiguration }),
    debug.registerDebugConfigurationProvider(TYPE, { provideDebugConfigurations }, dynamic),
    commands.registerCommand("rankrun.pickProgram", pickProgram),
    commands.registerCommand("rankrun.pickJob", pickJob),
    ...["continue", "next", "stepIn", "stepOut"].map((request) =>
      commands.registerCommand(`rankrun.${request}`, (clicked) => moveOneRank(request, clicked)),
    ),
  );
};

/**
 * @param {vscode.DebugSession} session
 * @returns {Promise<vscode.DebugAdapterExecutable>}
 */
async function createDebugAdapterDescriptor({ workspaceFolder }) {
  const program = await findRankrun(workspaceFolder);
  return new vscode.DebugAdapterExecutable(program, ["dap"], { cwd: workspaceFolder?.uri.fsPath });
}

/**
 * @param {vscode.WorkspaceFolder | undefined} folder
 * @returns {Promise<vscode.DebugConfiguration[]>}
 */
async function provideDebugConfigurations(folder) {
  const programs = await findPrograms(folder);
  const only = folder && programs.length === 1 && path.relative(folder.uri.fsPath, programs[0]);
  const program = only ? `\${workspaceFolder}/${only}` : `\${command:pickProgram}`;
  return [
    { type: TYPE, request: "launch", name: "Launch an MPI job", program, args: [], ranks: 4, options: [] },
    { type: TYPE, request: "attach", name: "Attach to an MPI job", job: `\${command:pickJob}` },
  ];
}

/**
 * F5 without a launch.json gives an empty configuration.
 * @param {vscode.WorkspaceFolder | undefined} folder
 * @param {vscode.DebugConfiguration} configuration
 * @returns {Promise<vscode.DebugConfiguration>}
 */
async function resolveDebugConfiguration(folder, configuration) {
  if (configuration.request) return configuration;
  const [launch] = await provideDebugConfigurations(folder);
  return { ...launch, noDebug: configuration.noDebug };
}

/** @returns {Promise<string | undefined>} */
async function pickProgram() {
  const programs = await findPrograms(undefined);
  const title = "The MPI program to debug";
  if (programs.length === 0) {
    return vscode.window.showInputBox({
      title,
      prompt: "The workspace holds none. Build it with -g, or give its path.",
    });
  }
  const items = programs.map((file) => ({ label: vscode.workspace.asRelativePath(file), file }));
  return (await vscode.window.showQuickPick(items, { title }))?.file;
}

/** @returns {Promise<string | undefined>} */
async function pickJob() {
  const rankrun = await findRankrun(vscode.workspace.workspaceFolders?.[0]);
  const { stdout } = await promisify(execFile)(rankrun, ["jobs"]);
  const items = [...stdout.matchAll(/^(\d+) +(.*)$/gm)].map(([, label, description]) => ({ label, description }));
  const title = "The job to attach to";
  if (items.length === 0) {
    const prompt = "You have no job on this host. Name one elsewhere, as HOST:PID or slurm:ID.";
    return vscode.window.showInputBox({ title, prompt });
  }
  return (await vscode.window.showQuickPick(items, { title, matchOnDescription: true }))?.label;
}

/**
 * VS Code's own buttons never ask for a single thread, so they move every rank.
 * @param {string} request
 * @param {number | undefined} clicked The thread whose menu in the call stack was used.
 * @returns {Promise<void>}
 */
async function moveOneRank(request, clicked) {
  const { activeStackItem, activeDebugSession } = vscode.debug;
  const threadId = clicked ?? activeStackItem?.threadId;
  await activeDebugSession?.customRequest(request, { threadId, singleThread: true });
}

/**
 * @param {vscode.WorkspaceFolder | undefined} folder
 * @returns {Promise<string>}
 */
async function findRankrun(folder) {
  const name = vscode.workspace.getConfiguration("rankrun", folder).get("path", "rankrun");
  const folders = name.includes("/")
    ? [folder?.uri.fsPath ?? "/"]
    : (process.env.PATH ?? "").split(":").filter(Boolean);
  for (const file of folders.map((it) => path.resolve(it, name))) {
    if (await executableStatus(file)) return file;
  }
  throw new Error(`Cannot find the program "${name}". Install rankrun, or give its path in the setting rankrun.path.`);
}

/**
 * The compiled programs in one folder or in all of the workspace, with the latest build first.
 * @param {vscode.WorkspaceFolder | undefined} folder
 * @returns {Promise<string[]>}
 */
async function findPrograms(folder) {
  const everything = folder ? new vscode.RelativePattern(folder, "**") : "**";
  const neverPrograms = "{**/.*/**,**/CMakeFiles/**,**/*.so,**/*.so.*,**/*.o,**/*.h,**/*.c,**/*.cpp}";
  const programs = [];
  for (const { fsPath } of await vscode.workspace.findFiles(everything, neverPrograms, MOST_FILES)) {
    const status = await executableStatus(fsPath);
    if (status && (await isElf(fsPath))) programs.push({ fsPath, built: status.mtimeMs });
  }
  return programs.sort((a, b) => b.built - a.built).map(({ fsPath }) => fsPath);
}

/**
 * @param {string} file
 * @returns {Promise<import("node:fs").Stats | undefined>}
 */
async function executableStatus(file) {
  const status = await fs.stat(file).catch(() => undefined);
  return status?.isFile() && status.mode & 0o111 ? status : undefined;
}

/**
 * @param {string} file
 * @returns {Promise<boolean>}
 */
async function isElf(file) {
  const handle = await fs.open(file).catch(() => undefined);
  try {
    return String((await handle?.read(Buffer.alloc(4), 0, 4, 0))?.buffer) === "\x7fELF";
  } finally {
    await handle?.close();
  }
}
