//! Runs the job's real state machines on a fake clock, at a size that no test cluster has.
//! `docs/simulation.md` has the figures and the assumptions. The tests inject faults into smaller jobs.

mod cluster;
mod costs;
mod memory;
mod node;
mod program;
mod records;
mod scenario;
#[cfg(test)]
mod tests;
mod vertex;
mod viewer;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use rankrun_launcher::analysis::slowness::Slowness;
use rankrun_pmi::NodeSet;

use self::cluster::Cluster;
use self::costs::Costs;
use self::program::Program;
use self::records::{Slip, Usage};
use self::scenario::{Record, Scenario};

const MOST_SECONDS: f64 = 10.0;
const MOST_BYTES: usize = 1_000_000_000;
/// How much the launcher's messages may grow with ten times the ranks. The tree is deeper then, and
/// the job longer, so that more early shares and heartbeats arrive.
const MESSAGE_GROWTH: f64 = 2.0;
/// The same for the bytes of one screen of `rankrun top`. Larger numbers take a few more bytes to write.
const SCREEN_GROWTH: f64 = 1.2;
const MB: f64 = 1e6;

fn main() -> ExitCode {
    match simulate(&command().get_matches()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("simulate: {error}");
            ExitCode::from(2)
        }
    }
}

fn command() -> Command {
    let number = |name: &'static str, least: i64, default: u128, help: &'static str| {
        let arg = Arg::new(name).long(name).value_name("N").value_parser(value_parser!(u32).range(least..));
        arg.default_value(default.to_string()).help(help)
    };
    let cost = |name, default: Duration, help| number(name, 0, default.as_micros(), help).value_name("MICROSECONDS");
    let flag = |name: &'static str, help: &'static str| Arg::new(name).long(name).action(ArgAction::SetTrue).help(help);
    let costs = Costs::default();
    Command::new("simulate").about("Simulates a job, and smaller ones to compare it with").args([
        number("nodes", 10, 10_000, "Hosts"),
        number("ranks", 10, 100, "Ranks on each host"),
        Arg::new("fanout").long("fanout").value_name("N").value_parser(value_parser!(u32)).help("As for a real job"),
        number("seed", 0, 1, "Varies the times of logins and messages"),
        flag("cyclic", "Deal the ranks to the hosts one by one"),
        flag("random-peers", "Each rank gets the values of any two ranks, not of its neighbours"),
        flag("no-proxy-logins", "Only the launcher can log in to a host"),
        flag("exact", "Leave out the state machines' real processor time, so that a seed replays exactly"),
        flag("alone", "Leave out the smaller jobs"),
        flag("top", "Measure the launcher's traffic for `rankrun top`, in place of the start-up"),
        flag("check", "Measure the launcher's traffic for `--check`, in place of the start-up"),
        cost("login", costs.login, "A login, until the proxy runs"),
        cost("login-cpu", costs.login_cpu, "The parent's processor time for a login"),
        cost("message", costs.message, "Sending or receiving a message"),
        cost("rank", costs.rank, "Starting and reaping a rank"),
        cost("request", costs.request, "A PMI request and its reply"),
        cost("latency", costs.latency, "The network, one way"),
        number("bandwidth", 1, (costs.bandwidth / MB) as u128, "What a host can send, in MB/s"),
    ])
}

/// Returns whether every target holds.
fn simulate(args: &ArgMatches) -> Result<bool, String> {
    let [nodes, ranks] = ["nodes", "ranks"].map(|name| number(args, name));
    if args.get_flag("top") {
        return simulate_top(args, nodes, ranks);
    }
    if args.get_flag("check") {
        return simulate_check(args, nodes, ranks);
    }
    println!(" nodes  ranks  fan-out | all ready, s  ended, s | launcher: MB  messages  MB in  MB out  CPU, s");
    let run = |nodes, ranks, fanout| row(&scenario(args, nodes, ranks, fanout), [nodes, ranks]);
    let whole = run(nodes, ranks, args.get_one("fanout").copied())?;
    let (time, memory, messages) = (seconds(&whole), whole.launcher_memory, whole.launcher_messages() as f64);
    let mut targets = vec![
        (format!("{time:.2} simulated seconds; target under {MOST_SECONDS}"), time < MOST_SECONDS),
        (format!("{:.0} MB at the launcher; target under 1000", memory as f64 / MB), memory < MOST_BYTES),
    ];
    if !args.get_flag("alone") {
        let fanout = Some(whole.fanout);
        let (fewer_nodes, fewer_ranks) = (run(nodes / 10, ranks, fanout)?, run(nodes, ranks / 10, fanout)?);
        let wider = run(nodes, ranks, Some(whole.fanout * 4))?;
        let growth = |smaller: &Record| messages / smaller.launcher_messages() as f64;
        let mut at_most = |what: &str, factor: f64, limit: f64| {
            targets.push((format!("{factor:.1} times {what}; target at most {limit}"), factor <= limit));
        };
        at_most("the time at 10 times the hosts", time / seconds(&fewer_nodes), 10.0);
        at_most("the memory at 10 times the hosts", memory as f64 / fewer_nodes.launcher_memory as f64, 10.0);
        at_most("the messages at 10 times the hosts", growth(&fewer_nodes), MESSAGE_GROWTH);
        at_most("the messages at 10 times the ranks on each", growth(&fewer_ranks), MESSAGE_GROWTH);
        println!("\n{:.1} times the messages at 4 times the fan-out", 1.0 / growth(&wider));
    }
    for (text, held) in targets.iter() {
        println!("{text}: {}", if *held { "holds" } else { "MISSED" });
    }
    Ok(targets.iter().all(|(_, held)| *held))
}

/// Returns whether a screen costs the launcher about the same in smaller jobs.
fn simulate_top(args: &ArgMatches, nodes: u32, ranks: u32) -> Result<bool, String> {
    println!(" nodes  ranks  fan-out | for each screen: messages  KB in");
    let (mut kilobytes, mut fanout) = (Vec::new(), args.get_one("fanout").copied());
    for (nodes, ranks) in [(nodes, ranks), (nodes / 10, ranks), (nodes, ranks / 10)] {
        let mut scenario = Scenario { is_watched: true, ..scenario(args, nodes, ranks, fanout) };
        // Longer values would only take the simulator's time.
        scenario.program = Program { compute: Duration::from_secs(3), value: 8, ..scenario.program };
        let record = Cluster::run(&scenario).map_err(|error| error.to_string())?;
        let is_right =
            |overview: &_| Slowness::of(overview).culprits().iter().map(|row| row.process.rank).eq([viewer::SLOW]);
        if record.overviews.is_empty() || !record.overviews.iter().all(is_right) {
            return Err("the view did not name the slow rank".into());
        }
        let per_screen = |total: usize| total as f64 / record.overviews.len() as f64;
        let (messages, size) = (per_screen(record.answers.messages), per_screen(record.answers.bytes) / 1000.0);
        println!("{nodes:6} {ranks:6} {:8} | {messages:25.0} {size:6.0}", record.fanout);
        fanout = Some(record.fanout);
        kilobytes.push(size);
    }
    let growth = kilobytes[0] / kilobytes[1].min(kilobytes[2]);
    let held = growth <= SCREEN_GROWTH;
    println!(
        "\n{growth:.2} times the bytes at 10 times the ranks; target at most {SCREEN_GROWTH}: {}",
        if held { "holds" } else { "MISSED" }
    );
    Ok(held)
}

/// Returns whether a correct job costs the launcher about the same with fewer hosts, ranks or calls.
fn simulate_check(args: &ArgMatches, nodes: u32, ranks: u32) -> Result<bool, String> {
    const STEPS: u64 = 1_000_000;
    println!(" nodes  ranks    steps  fan-out  mistake    | replies  KB in | ended, s");
    let (mut kilobytes, mut fanout) = (Vec::new(), args.get_one("fanout").copied());
    let correct = [(nodes, ranks, STEPS), (nodes / 10, ranks, STEPS), (nodes, ranks / 10, STEPS), (nodes, ranks, 1000)];
    let faulty = [Slip::Operator, Slip::Unreceived, Slip::Deadlock].map(|slip| ((nodes, ranks, STEPS), Some(slip)));
    for ((nodes, ranks, steps), slip) in correct.map(|job| (job, None)).into_iter().chain(faulty) {
        let mut scenario = scenario(args, nodes, ranks, fanout);
        let compute = Duration::from_secs(if slip == Some(Slip::Deadlock) { 3600 } else { 1 });
        scenario.options += " --check";
        scenario.program = Program { compute, value: 8, usage: Usage { steps, slip }, ..scenario.program };
        let record = Cluster::run(&scenario).map_err(|error| error.to_string())?;
        if record.mistakes().len() != slip.iter().count() {
            return Err(format!("with the mistake {slip:?}, it found {:?}", record.mistakes()));
        }
        let (name, size) =
            (slip.map_or("none".into(), |slip| format!("{slip:?}")), record.answers.bytes as f64 / 1000.0);
        let (width, replies, ended) = (record.fanout, record.answers.messages, seconds(&record));
        println!("{nodes:6} {ranks:6} {steps:8} {width:8}  {name:10} | {replies:7} {size:6.0} | {ended:8.2}");
        fanout = Some(record.fanout);
        kilobytes.extend(slip.is_none().then_some(size));
    }
    let growth = kilobytes[0] / kilobytes.iter().copied().fold(f64::MAX, f64::min);
    let held = growth <= MESSAGE_GROWTH;
    let verdict = if held { "holds" } else { "MISSED" };
    println!("\n{growth:.2} times the bytes of the smaller correct jobs; target at most {MESSAGE_GROWTH}: {verdict}");
    Ok(held)
}

fn scenario(args: &ArgMatches, nodes: u32, ranks: u32, fanout: Option<u32>) -> Scenario {
    let fanout = fanout.map(|count| format!(" --fanout {count}")).unwrap_or_default();
    let cost = |name| Duration::from_micros(number(args, name).into());
    let each = if args.get_flag("cyclic") { 1 } else { ranks };
    Scenario {
        seed: number(args, "seed").into(),
        options: format!("-hosts n[1-{nodes}]:{each} -n {}{fanout}", u64::from(nodes) * u64::from(ranks)),
        program: Program { random_peers: args.get_flag("random-peers"), ..Program::default() },
        costs: Costs {
            login: cost("login"),
            login_cpu: cost("login-cpu"),
            message: cost("message"),
            rank: cost("rank"),
            request: cost("request"),
            latency: cost("latency"),
            bandwidth: f64::from(number(args, "bandwidth")) * MB,
            real_cpu: !args.get_flag("exact"),
        },
        refuse_proxies: if args.get_flag("no-proxy-logins") { NodeSet::everything() } else { NodeSet::new() },
        ..Scenario::default()
    }
}

/// Runs one job, and prints its figures.
fn row(scenario: &Scenario, [nodes, ranks]: [u32; 2]) -> Result<Record, String> {
    let record = Cluster::run(scenario).map_err(|error| error.to_string())?;
    let (Some(started), Some(0)) = (record.started(), record.outcome().map(|outcome| outcome.status)) else {
        return Err(format!("the job failed: {:?}", record.outcome()));
    };
    let [received, sent] = record.launcher_traffic.map(|traffic| traffic.bytes as f64 / MB);
    println!(
        "{nodes:6} {ranks:6} {:8} | {:12.2} {:9.2} | {:12.1} {:9} {received:6.1} {sent:7.1} {:7.2}",
        record.fanout,
        started.since_start().as_secs_f64(),
        seconds(&record),
        record.launcher_memory as f64 / MB,
        record.launcher_messages(),
        record.launcher_cpu.as_secs_f64(),
    );
    Ok(record)
}

fn seconds(record: &Record) -> f64 {
    record.all_gone.since_start().as_secs_f64()
}

fn number(args: &ArgMatches, name: &str) -> u32 {
    *args.get_one(name).expect("every number has a default")
}
