//! The launcher's one loop, between the job's state machine, the tree of proxies and the console.

mod debug;
mod mpir;
mod names;
mod requests;
mod stage;
mod stall;
mod stdin;

use std::error::Error;
use std::io::{self, IsTerminal};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use bytes::Bytes;
use jiff::Timestamp;
use mio::{Events, Poll, Waker};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use rankrun_link::transport::Endpoint;
use rankrun_pmi::{Names, Process, Rank, RankSet, Spawn, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::Problem;
use rankrun_protocol::message::{Down, Up};
use rankrun_protocol::query::Answer;
use rankrun_protocol::report::Stream;
use rankrun_protocol::traffic::Class;
use rankrun_proxy::keeper::LocalProxy;
use rankrun_proxy::sys::signals::Signals;
use rankrun_tree::BACKLOG;
use rankrun_tree::Clock;
use rankrun_tree::links::{Delivery, Tree};
use rankrun_tree::logging::{self, Records};
use rankrun_tree::token::Source;

use self::debug::Debugging;
use self::mpir::Mpir;
use self::names::NameService;
use self::requests::Requests;
use self::stage::StagedFiles;
use self::stall::Stall;
use crate::job::event::{Event, Launch, Note};
use crate::job::{Action, Job, Recipient};
use crate::nameserver;
use crate::output::Console;
use crate::plan::{Plan, Spawner};
use crate::records::Recorder;
use crate::render::{exit_codes, html};

/// While the console has more than this to write, the proxies get no credit.
const CONSOLE_BACKLOG: usize = 1 << 20;
const PIECES_PER_TURN: usize = 8;

struct Launcher {
    poll: Poll,
    waker: Arc<Waker>,
    clock: Clock,
    signals: Signals,
    /// A signal has come. It is handled after the links are read, since those may show that the ranks have started.
    signalled: bool,
    job: Job,
    tree: Tree,
    console: Console,
    recorder: Recorder,
    requests: Requests,
    debugging: Debugging,
    records: Option<Records>,
    spawner: Spawner,
    names: NameService,
    mpir: Mpir,
    /// With `-profile`, the PMI requests that the nodes have reported.
    pmi_requests: Option<u64>,
    /// Whether our stdin is to travel over the links, and its pieces once the ranks have started.
    forwards_stdin: bool,
    stdin: Option<Receiver<Result<Bytes, Problem>>>,
    staged_files: StagedFiles,
    stall: Stall,
    /// The reader has stalled and the job should be over, so output is dropped.
    dropping: bool,
}

/// Runs the job, and returns its exit status. The process must have no other thread yet.
/// `editor` leads to the debug adapter that has started us, if one has.
pub fn run(plan: Plan, editor: Option<UnixStream>) -> Result<u8, Box<dyn Error>> {
    let readers = plan.settings.stdin.intersection(&plan.world.ranks());
    let first_local = plan.nodes.iter().find(|node| node.local).map(|node| node.id);
    // Rank 0 then takes only what it reads, and the rest stays for the script around us. A terminal
    // is not lent, because a rank in its own session would read it even from the background.
    let lends_stdin = readers == RankSet::one(Rank(0))
        && first_local == plan.world.placement.node_of(Rank(0))
        && !io::stdin().is_terminal();
    let (local, local_link) =
        first_local.map(|_| LocalProxy::fork(lends_stdin, plan.settings.tuning.yields)).transpose()?.unzip();

    let mut events = Events::with_capacity(256);
    let result = Launcher::new(plan, local_link, !readers.is_empty() && !lends_stdin).and_then(|mut launcher| {
        if let Some(socket) = editor {
            launcher.admit_editor(socket)?;
        }
        launcher.run_job(&mut events)?;
        Ok(launcher)
    });
    if let Some(local) = local {
        local.end(result.as_ref().is_ok_and(|launcher| launcher.tree.local_proxy_has_finished()));
    }
    Ok(result?.conclude(&mut events)?)
}

impl Launcher {
    fn new(plan: Plan, local_link: Option<Endpoint>, forwards_stdin: bool) -> Result<Self, Box<dyn Error>> {
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
        let poll = Poll::new()?;
        let waker = Arc::new(Waker::new(poll.registry(), Source::Waker.token(0))?);
        // SIGCHLD is caught in case it was ignored, which would hide how the local proxy ended.
        let more = [Signal::SIGTSTP, Signal::SIGCONT, Signal::SIGCHLD];
        let records = plan.settings.log.as_ref().map(|filter| logging::start(filter, waker.clone())).transpose();
        let shared_names =
            plan.nameserver.map(|server| nameserver::Client::start(server, waker.clone())).transpose()?;
        let names = shared_names.map_or_else(|| NameService::Own(Names::default()), NameService::Shared);
        let settings = Arc::new(plan.settings);
        let mut job = Job::new(settings.clone(), plan.nodes, plan.world, plan.timeout);
        job.watch_for_hang(plan.hang_after);
        job.watch_memory();
        Ok(Self {
            records: records.map_err(|error| format!("RANKRUN_LOG: {error}; write a filter such as debug"))?,
            signals: Signals::new(&more, poll.registry(), Source::Signals.token(0))?,
            signalled: false,
            console: Console::new(&plan.output, waker.clone())?,
            recorder: Recorder::new(plan.output.keeps_history),
            requests: Requests::new(poll.registry())?,
            debugging: Debugging::new(&settings),
            tree: Tree::new(None, settings.clone(), poll.registry().try_clone()?, local_link),
            job,
            poll,
            waker,
            clock: Clock::start(),
            spawner: plan.spawner,
            names,
            mpir: Mpir::default(),
            pmi_requests: settings.profile.then_some(0),
            forwards_stdin,
            stdin: None,
            staged_files: StagedFiles::open(&plan.staged)?,
            stall: Stall::default(),
            dropping: false,
        })
    }

    fn run_job(&mut self, events: &mut Events) -> io::Result<()> {
        self.emit(&Event::Launched(Launch {
            at: Timestamp::now(),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            pid: std::process::id(),
            slurm_job: std::env::var("SLURM_JOB_ID").ok(),
        }));
        loop {
            let now = self.clock.now();
            self.tree.read(now);
            self.deliver(now);
            self.handle_signals(now);
            if let Some(cause) = self.console.fault() {
                self.job.fail(cause);
            }
            self.poll_name_server();
            self.mpir.handle_time(now, &mut self.job);
            self.recorder.handle_time(now, &self.job.layout);
            self.job.handle_time(now);
            self.deliver(now);
            if self.tree.relay.is_drained() {
                self.tree.close(now);
                self.tree.relay.handle_time(Instant::MAX);
                self.deliver(now);
                return Ok(());
            }
            self.watch_reader(now);
            if self.dropping || self.console.backlog() < CONSOLE_BACKLOG {
                self.tree.release(Class::Output);
            }
            self.tree.release(Class::Log);
            self.tree.write();
            self.forward_stdin(now);
            self.forward_files(now);
            self.wait(events, if self.has_files_to_send() { now } else { self.tree.next_deadline() })?;
        }
    }

    /// Writes the final report, and waits for the reader to take everything.
    fn conclude(&mut self, events: &mut Events) -> io::Result<u8> {
        self.close_debugger(events)?;
        if let Some(count) = self.pmi_requests {
            let own_host = nix::unistd::gethostname().unwrap_or_default();
            self.console.print(Stream::Stdout, &exit_codes::profile(&own_host.to_string_lossy(), count));
        }
        let mut status = self.job.conclude(self.clock.now(), Timestamp::now());
        self.stall = Stall::default();
        self.mpir = Mpir::Idle;
        loop {
            let now = self.clock.now();
            self.handle_signals(now);
            self.job.handle_time(now);
            self.deliver(now);
            let backlog = if self.dropping { self.console.last_words_backlog() } else { self.console.backlog() };
            let late_fault = self.console.late_fault();
            let stalled = self.job.is_hurried() && self.stall.observe(now, backlog);
            if status == 0 {
                // Status 0 promises that all output was delivered, so output that was lost turns it into a failure.
                status = late_fault.unwrap_or(if stalled || self.dropping { 255 } else { 0 });
            }
            if (stalled || self.dropping) && self.console.report_dropped_output() {
                // The report gets its own time to be read.
                (self.dropping, self.stall) = (true, Stall::default());
                continue;
            }
            if late_fault.is_some() {
                continue;
            }
            if backlog == 0 || stalled {
                self.recorder.close();
                return Ok(status);
            }
            self.wait(events, Instant::MAX)?;
        }
    }

    fn wait(&mut self, events: &mut Events, deadline: Instant) -> io::Result<()> {
        self.show_records();
        self.console.flush();
        let deadline =
            [self.job.next_deadline(), self.stall.deadline(), self.mpir.deadline(), self.recorder.next_deadline()]
                .into_iter()
                .flatten()
                .fold(deadline, Instant::min);
        rankrun_tree::wait(&mut self.poll, events, deadline - self.clock.now())?;
        let now = self.clock.now();
        for event in events.iter() {
            match Source::of(event.token()) {
                (Source::Signals, _) => self.signalled = true,
                (source @ (Source::Child | Source::Connector), index) => self.tree.handle_ready(now, source, index),
                (Source::Control, _) => self.requests.handle_ready(now, &mut self.job, &mut self.debugging.hub),
                // A wake-up needs no handling, since every turn polls the other threads.
                _ => {}
            }
        }
        Ok(())
    }

    /// Moves messages between job, tree and console until none has more to say.
    fn deliver(&mut self, now: Instant) {
        loop {
            while let Some(action) = self.job.poll_action() {
                self.act(now, action);
            }
            if let Some(action) = self.debugging.hub.poll_action() {
                self.act_for_debugger(now, action);
                continue;
            }
            match self.tree.poll() {
                Some(Delivery::Up(Up::Debug(news))) => self.debugging.hub.handle_news(news, &self.job.layout),
                Some(Delivery::Up(Up::PmiRequests(count))) => *self.pmi_requests.get_or_insert(0) += count,
                Some(Delivery::Up(message)) => self.job.handle_up(now, message),
                Some(Delivery::Local(_)) => unreachable!("the root has no ranks"),
                None => return,
            }
        }
    }

    fn act(&mut self, now: Instant, action: Action) {
        match action {
            Action::Send(message) => self.tree.send_down(now, message),
            Action::Emit(event @ Event::Started(WorldId(0))) => {
                self.emit(&event);
                self.mpir.handle_started(now, &mut self.job);
            }
            Action::Emit(event) => self.emit(&event),
            Action::Spawn { asker, request } => self.spawn(now, asker, &request),
            Action::Name { asker, request } => self.ask_name(asker, request),
            Action::Answered { recipient, answer, missing } => match (recipient, answer) {
                (Recipient::Mpir, Answer::Pids(pids)) => mpir::publish(&self.job, pids),
                (Recipient::Stacks, Answer::Stacks(samples)) => {
                    self.requests.handle_samples(now, samples, &missing, &mut self.job)
                }
                (Recipient::Client(client), Answer::Status(statuses)) => {
                    self.requests.handle_statuses(client, statuses, missing, &self.job)
                }
                (Recipient::Client(client), Answer::Top(overview)) => {
                    self.requests.handle_overview(client, overview, missing, &self.job)
                }
                _ => unreachable!("{recipient:?} asked a query of another kind"),
            },
            Action::Pending { recipient, calls } => self.requests.handle_pending(recipient, calls, &self.job),
            Action::Stop => {
                self.tree.stop_process();
                self.job.resume(self.clock.now());
            }
        }
    }

    fn emit(&mut self, event: &Event) {
        match event {
            Event::Output(_) if self.dropping => return,
            Event::Output(chunk) => self.requests.logs.handle_output(chunk, &mut self.requests.server),
            Event::Started(WorldId(0)) if self.forwards_stdin => match stdin::start(self.waker.clone()) {
                Ok(pieces) => self.stdin = Some(pieces),
                Err(error) => self.job.fail(crate::job::event::Cause::Other(Problem {
                    problem: format!("cannot read stdin: {error}"),
                    remedy: "Raise the limit on processes (ulimit -u), or use --stdin none.".into(),
                })),
            },
            Event::Finished(_) => self.show_records(),
            _ => {}
        }
        self.debugging.hub.handle_event(event, &self.job.layout);
        self.recorder.handle_event(self.clock.now(), event, &self.job.layout);
        if matches!(event, Event::Finished(_)) {
            self.console.write_page(|| html::page(self.recorder.record(&self.job.layout)));
        }
        self.console.handle(event, &self.job.layout);
    }

    fn spawn(&mut self, now: Instant, asker: Process, request: &Spawn) {
        let layout = &self.job.layout;
        let Some(parent) = layout.world(asker.world) else { return };
        let (id, mut nodes) = (WorldId(layout.worlds.len() as u32), layout.nodes.clone());
        match self.spawner.world(id, parent, request, &mut nodes, &self.job.load()) {
            Ok(world) => self.job.add_world(now, nodes.split_off(layout.nodes.len()), world, Some(asker)),
            Err(error) => self.job.refuse_spawn(asker, Note::SpawnRefused { asker, why: error.to_string() }),
        }
    }

    fn handle_signals(&mut self, now: Instant) {
        if std::mem::take(&mut self.signalled) {
            for signal in self.signals.take().into_iter().filter(|&signal| signal != Signal::SIGCHLD) {
                if signal != Signal::SIGINT || !self.debugging.takes_interrupt() {
                    self.job.handle_signal(now, signal);
                }
            }
        }
    }

    fn forward_stdin(&mut self, now: Instant) {
        while self.tree.backlog(Class::Input) < BACKLOG
            && let Some(piece) = self.stdin.as_ref().and_then(|pieces| pieces.try_recv().ok())
        {
            match piece {
                Ok(piece) => self.tree.send_down(now, Down::Stdin(piece)),
                Err(problem) => self.job.fail(crate::job::event::Cause::Other(problem)),
            }
            self.deliver(now);
            self.tree.write();
        }
    }

    /// Sends pieces of the staged files until the links are full, or it is time to handle signals again.
    fn forward_files(&mut self, now: Instant) {
        for _ in 0..PIECES_PER_TURN {
            if self.has_files_to_send() {
                self.job.handle_piece(now, self.staged_files.next_piece());
                self.deliver(now);
                self.tree.write();
            }
        }
    }

    fn has_files_to_send(&self) -> bool {
        self.job.wants_piece() && self.tree.backlog(Class::Bulk) < BACKLOG
    }

    /// A proxy says that it is done only after its output. So if the job should be over and the reader takes
    /// nothing, output is dropped to let that message through.
    fn watch_reader(&mut self, now: Instant) {
        let is_waiting = self.job.is_hurried() && !self.job.is_running() && !self.dropping;
        self.dropping |= self.stall.observe(now, if is_waiting { self.console.backlog() } else { 0 });
    }

    fn show_records(&mut self) {
        for record in self.records.iter().flat_map(Records::take) {
            if self.console.last_words_backlog() < 8 * CONSOLE_BACKLOG {
                self.console.print(Stream::Stderr, &format!("[launcher] {record}"));
            }
        }
    }
}
