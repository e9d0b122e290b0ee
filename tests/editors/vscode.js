// A user's first hour with the extension, in code-server and Chromium. tests/editors/run starts it in the workspace.
//
//   node vscode.js VSIX FOLDER-FOR-PICTURES
const assert = require("node:assert/strict");
const { execFileSync, spawn } = require("node:child_process");
const { on, once } = require("node:events");
const { mkdirSync, readFileSync, writeFileSync } = require("node:fs");
const { chromium } = require("playwright-core");

const [vsix, pictures] = process.argv.slice(2);
const hosts = process.env.CLUSTER_HOSTS.split(",");
const SETTINGS = {
  // The editor takes its PATH from a login shell.
  "rankrun.path": process.env.RANKRUN,
  "workbench.startupEditor": "none",
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "chat.disableAIFeatures": true,
  "editor.minimap.enabled": false,
  "editor.autoClosingQuotes": "never",
  "editor.autoClosingBrackets": "never",
  "editor.autoSurround": "never",
  "remote.autoForwardPorts": false,
  "debug.toolBarLocation": "commandCenter",
};

async function startServer() {
  // It needs the Node that came with it. An empty gallery keeps it from asking the network for extensions.
  const env = {
    ...process.env,
    PATH: `${process.env.EDITORS}/code-server/bin:${process.env.PATH}`,
    EXTENSIONS_GALLERY: "{}",
  };
  const extensions = ["--extensions-dir", `${process.env.HOME}/extensions`];
  execFileSync("code-server", [...extensions, "--install-extension", vsix], { env });
  for (const scope of ["User", "Machine"]) {
    const folder = `${process.env.HOME}/.local/share/code-server/${scope}`;
    mkdirSync(folder, { recursive: true });
    writeFileSync(`${folder}/settings.json`, JSON.stringify(SETTINGS));
  }
  const options = ["--bind-addr", "127.0.0.1:0", "--auth", "none", "--disable-telemetry", "--disable-update-check"];
  const server = spawn("code-server", [...extensions, ...options, "--disable-workspace-trust"], { env });
  for await (const [text] of on(server.stdout, "data")) {
    const [address] = String(text).match(/http:\/\/127\S+/) ?? [];
    if (address) return address;
  }
}

class Window {
  constructor(page) {
    this.page = page;
  }

  see(selector, hasText) {
    return this.page.locator(selector, { hasText }).first().waitFor();
  }

  row(view, hasText) {
    return this.page.locator(`${view} .monaco-list-row`, { hasText });
  }

  async pick(typed, hasText) {
    await this.page.locator(".quick-input-box input").fill(typed);
    await this.row(".quick-input-list", hasText).first().click();
  }

  async command(name) {
    await this.page.keyboard.press("F1");
    await this.pick(`>${name}`, name);
  }

  async open(file) {
    await this.page.keyboard.press("F1");
    await this.pick(file, file);
    await this.see(".tab.active", file);
    // Extensions bring the languages, so those have been read by now.
    await this.see('[id="status.editor.mode"]', /^\s*C\s*$/);
  }

  async toggleBreakpoint(line) {
    await this.page.keyboard.press("F1");
    await this.pick(`:${line}`, `line ${line}`);
    await this.page.keyboard.press("F9");
    await this.see(".glyph-margin-widgets .codicon-debug-breakpoint");
  }

  async type(line, answer) {
    await this.command("Debug Console: Focus on Debug Console View");
    await this.page.locator(".repl-input-wrapper .monaco-editor").click();
    await this.page.keyboard.insertText(line);
    await this.page.keyboard.press("Enter");
    await this.see(".repl .evaluation-result", answer);
  }

  async stopsAt(line) {
    await this.see(".debug-call-stack .stack-frame .line-number", new RegExp(`^${line}:`));
    await this.row(".debug-call-stack", /running/i).waitFor({ state: "detached" });
  }

  ends() {
    return this.page.locator(".statusbar.debugging").waitFor({ state: "detached" });
  }

  picture(name) {
    return this.page.screenshot({ path: `${pictures}/${name}.png` });
  }
}

async function withoutConfiguration(window, line) {
  const { page } = window;
  await window.open("heat.c");
  await window.toggleBreakpoint(line);
  await page.keyboard.press("F5");
  await window.stopsAt(line);
  await window.see(".repl", "[0] starting with 64 degrees");
  await page.keyboard.press("F10");
  await window.stopsAt(line + 1);
  await window.type("ranks", `stopped in main (heat.c:${line + 1})`);
  await window.type("rod.heat[0]", /\[0,2-3\] 0\s+\[1\] +64/);

  await window.row(".debug-variables", "Locals").click();
  await window.row(".debug-variables", "All ranks").click();
  await window.see(".debug-variables", "[0-3] 4");
  await window.picture("debugging");

  await window.row(".debug-call-stack", `rank 1 on ${hosts[1]}`).click({ button: "right" });
  await page.getByRole("menuitem", { name: "Step Into in This Rank Only" }).click({ delay: 200 });
  await window.see(".debug-call-stack .stack-frame", "relax");
  await window.type("ranks", /\[0,2-3\] .*stopped in main/);

  await window.command("Remove All Breakpoints");
  await page.keyboard.press("F5");
  await window.ends();
  await window.see(".repl", "[0] step 4: the rod holds");
}

async function withOfferedConfiguration(window) {
  await window.command("View: Show Run and Debug");
  await window.page.getByText("create a launch.json file").click();
  await window.see(".suggest-widget.visible");
  await window.page.keyboard.press("Escape");
  const file = ".vscode/launch.json";
  assert.match(readFileSync(file, "utf8"), /"program": "\$\{workspaceFolder\}\/heat"/);
  await window.page.keyboard.press("Control+f");
  await window.page.keyboard.insertText('"args": []');
  await window.see(".matchesCount", "1 of 1");
  await window.page.keyboard.press("Escape");
  await window.page.keyboard.insertText('"args": ["crash"]');

  // F5 saves the file first.
  await window.page.keyboard.press("F5");
  await window.see(".exception-widget", "SIGSEGV");
  await window.picture("crash");
  await window.page.keyboard.press("Shift+F5");
  await window.ends();
}

async function attaching(window) {
  execFileSync("cc", ["-g", "-pthread", `${__dirname}/../programs/ticker.c`, "-o", "ticker"]);
  const job = spawn("rankrun", ["-n", "2", "./ticker"]);
  await once(job.stdout, "data");
  await window.command("Debug: Select and Start Debugging");
  await window.row(".quick-input-list", "Attach to an MPI job").first().click();
  await window.row(".quick-input-list", "./ticker").click();
  await window.see(".tab.active", "ticker.c");
  await window.type("print done = 1", "[0-1] 1");
  const exited = once(job, "exit");
  await window.page.keyboard.press("Shift+F5");
  assert.deepEqual(await exited, [0, null]);
}

async function main() {
  const address = await startServer();
  const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
  const page = await browser.newPage({ viewport: { width: 1280, height: 760 } });
  page.setDefaultTimeout(90_000);
  const window = new Window(page);
  try {
    await page.goto(`${address}?folder=${process.cwd()}`);
    await window.see(".explorer-folders-view", "heat.c");
    const line = readFileSync("heat.c", "utf8").split("exchange(&rod)")[0].split("\n").length;
    await withoutConfiguration(window, line);
    await withOfferedConfiguration(window);
    await attaching(window);
  } finally {
    await window.picture("last");
    await browser.close();
  }
}

// The test cluster ends the server.
main().then(() => process.exit(0));
