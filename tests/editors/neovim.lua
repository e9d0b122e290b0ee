-- One session with nvim-dap, for tests/editors/run.
local dap = require("dap")

local function console()
  local buffer = vim.fn.bufnr("dap-repl")
  return buffer < 0 and "" or table.concat(vim.api.nvim_buf_get_lines(buffer, 0, -1, false), "\n")
end

local function await(what, condition)
  assert(vim.wait(90000, condition, 50), ("no %s; the debug console has:\n%s"):format(what, console()))
end

local function await_text(text)
  await(text, function() return console():find(text, 1, true) ~= nil end)
end

-- All four ranks have stopped, and the cursor is on this line.
local function await_line(line)
  await("stop on line " .. line, function()
    local session = dap.session()
    local stopped = vim.tbl_filter(function(thread) return thread.stopped end, session and session.threads or {})
    return #stopped == 4 and session.stopped_thread_id and (session.current_frame or {}).line == line and vim.fn.line(".") == line
  end)
end

vim.cmd.edit("heat.c")
local line = vim.fn.search("exchange(&rod)")
dap.toggle_breakpoint()
vim.cmd("normal! gg")
dap.repl.open()
dap.continue()
await_line(line)
assert(dap.session().threads[4].name == "rank 3 on " .. vim.split(vim.env.CLUSTER_HOSTS, ",")[2])
await_text("[0] starting with 64 degrees")
dap.step_over()
await_line(line + 1)
dap.repl.execute("print rod.heat[0]")
await_text("[0,2-3] 0\n[1]     64")
vim.cmd("normal! gg")
dap.restart()
await_line(line)
dap.clear_breakpoints()
dap.continue()
await_text("[0] step 4: the rod holds")
await("end", function() return dap.session() == nil end)
