//! No byte of output is lost, under any mix of options, line lengths, bursts and readers.

use std::fs::{self, File};
use std::io::{PipeReader, Read, Write};
use std::process::Stdio;
use std::time::Duration;

use fastrand::Rng;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::support::{Sandbox, Signal, eventually, need};

/// The sizes at which output is treated differently: the labeller's block, pieces that are copied, stdio's buffer,
/// shared payloads, the longest line and a pipe, a frame, a shared buffer and a link's backlog, its window, and the
/// limit of a message, of folding and of the launcher's backlog.
const LIMITS: [usize; 10] = [1, 16, 2 << 10, 4 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20];
/// Folding holds this many lines at most.
const FOLDED_LINES: usize = 32 << 10;
/// More pipes than may hold a long unfinished line at once.
const CROWD: usize = 70;
/// Without labels, a byte's value tells which of this many ranks wrote it.
const ALPHABETS: usize = 4;
const STREAMS: [&str; 2] = ["out", "err"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reader {
    Fast,
    Slow,
    Late,
    NonBlocking,
    File,
}

#[derive(Debug)]
struct Case {
    ranks: usize,
    /// With several hosts, the proxies form a chain.
    hosts: &'static str,
    /// How many bytes a rank writes at once.
    burst: usize,
    reader: Reader,
    label: bool,
    timestamps: bool,
    fold: bool,
    pty: bool,
    /// Stdout goes to a file for each rank.
    rank_files: bool,
    directory: bool,
    events: bool,
    /// `-output-from` leaves out rank 0.
    hide_first: bool,
}

fn near_a_limit(random: &mut Rng) -> usize {
    LIMITS[random.usize(..LIMITS.len())] + random.usize(..3) - 1
}

/// Lines of random bytes from one alphabet. The last line may have no end.
fn text(random: &mut Rng, alphabet: usize, size: usize) -> Vec<u8> {
    let letters: Vec<u8> =
        (0..=u8::MAX).filter(|&byte| byte != b'\n' && usize::from(byte) % ALPHABETS == alphabet).collect();
    // A prime length, so that a piece that is dropped or repeated shifts the pattern.
    let pattern: Vec<u8> = (0..4099).map(|_| letters[random.usize(..letters.len())]).collect();
    let mut text = pattern.repeat(size / pattern.len() + 1);
    text.truncate(size);
    let (usual, other) = (near_a_limit(random), near_a_limit(random));
    let mut end = 0;
    for _ in 0..FOLDED_LINES + 2 {
        end += if random.u16(..5000) == 0 || (usual > 100 && random.bool()) { other } else { usual };
        let Some(byte) = text.get_mut(end) else { break };
        *byte = b'\n';
        end += 1;
    }
    if let (Some(last), true) = (text.last_mut(), random.bool()) {
        *last = b'\n';
    }
    text
}

impl Case {
    fn draw(random: &mut Rng) -> Self {
        let crowded = random.u8(..12) == 0;
        let readers = [Reader::Fast, Reader::Slow, Reader::Late, Reader::NonBlocking, Reader::File];
        Self {
            ranks: if crowded { CROWD } else { random.usize(1..=ALPHABETS) },
            hosts: ["localhost", "a,b,c"][random.usize(..2)],
            burst: near_a_limit(random).max(if crowded { 2049 } else { 511 }),
            reader: readers[random.usize(..readers.len())],
            label: crowded || random.u8(..3) == 0,
            timestamps: random.u8(..6) == 0,
            fold: random.u8(..3) == 0,
            pty: random.u8(..4) == 0,
            rank_files: random.u8(..4) == 0,
            directory: random.u8(..3) == 0,
            events: random.u8(..8) == 0,
            hide_first: random.u8(..6) == 0,
        }
    }

    /// What each rank writes to one stream. Under `--fold`, some ranks begin with the same text.
    fn texts(&self, random: &mut Rng) -> Vec<Vec<u8>> {
        let size = |random: &mut Rng| match self.ranks {
            CROWD => random.usize(..20_000),
            _ if random.u8(..16) == 0 => 5 << 20,
            _ => near_a_limit(random),
        };
        let common_size = if self.fold { size(random) } else { 0 };
        let common = text(random, 0, common_size);
        let one = |rank| {
            let own_size = size(random);
            [if random.bool() { &common[..] } else { &[] }, &text(random, rank % ALPHABETS, own_size)].concat()
        };
        (0..self.ranks).map(one).collect()
    }

    fn options(&self) -> String {
        // A timestamp alone would not say whose line it is.
        let chosen = [
            (self.label || self.timestamps, "-l"),
            (self.timestamps, "--timestamps"),
            (self.fold, "--fold"),
            (self.pty, "--pty"),
            (self.rank_files, "-outfile-pattern shown.%r"),
            (self.directory, "--output-dir kept"),
            (self.events, "--events events"),
            (self.hide_first && self.ranks > 1, &format!("-output-from 1-{}", self.ranks - 1)),
        ];
        let chosen: Vec<_> = chosen.iter().filter(|(is_on, _)| *is_on).map(|(_, words)| *words).collect();
        format!("-launcher fork --fanout 1 -hosts {} -n {} {}", self.hosts, self.ranks, chosen.join(" "))
    }

    /// Runs the job, and returns its stdout and stderr.
    fn run(&self, sandbox: &Sandbox) -> [Vec<u8>; 2] {
        let copy = format!("dd bs={} status=none", self.burst);
        let script = format!("{copy} <err.$PMI_RANK >&2 & {copy} <out.$PMI_RANK; wait");
        let job = sandbox.rankrun(self.options().split_whitespace()).args(["sh", "-c", &script]);
        let (done, stdout) = if self.reader == Reader::File {
            let done = job.start_with(Stdio::null(), File::create(sandbox.path("stdout")).unwrap()).finish();
            (done, fs::read(sandbox.path("stdout")).unwrap())
        } else {
            let (pipe, writer) = std::io::pipe().unwrap();
            if self.reader == Reader::NonBlocking {
                fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
            }
            let reader = self.reader;
            let reading = std::thread::spawn(move || reader.read(pipe));
            (job.start_with(Stdio::null(), writer).finish(), reading.join().unwrap())
        };
        // A start on a busy machine may draw a notice.
        let stderr = done.success().stderr_bytes;
        let lines = stderr.split_inclusive(|&byte| byte == b'\n').filter(|line| !line.starts_with(b"rankrun: waiting"));
        [stdout, lines.collect::<Vec<_>>().concat()]
    }

    /// Checks that `shown` holds all of each rank's text, in order, and nothing else.
    fn check(&self, shown: &[u8], texts: &[&[u8]]) {
        if self.label || self.timestamps || self.fold {
            for (rank, (got, text)) in by_label(shown, texts.len()).iter().zip(texts).enumerate() {
                assert!(is_with_added_newlines(got, text), "rank {rank} wrote {}, and got {}", text.len(), got.len());
            }
            return;
        }
        assert_eq!(shown.len(), texts.iter().map(|text| text.len()).sum::<usize>());
        let mut unseen: Vec<_> = texts.iter().map(|text| text.iter().filter(|&&byte| byte != b'\n')).collect();
        for (at, byte) in shown.iter().enumerate().filter(|(_, byte)| **byte != b'\n') {
            assert!(unseen[usize::from(*byte) % ALPHABETS].next() == Some(byte), "byte {at} is out of place");
        }
        assert!(unseen.iter_mut().all(|rest| rest.next().is_none()), "text is missing");
    }
}

impl Reader {
    /// The pauses shape the load. No result depends on their length.
    fn read(self, mut pipe: PipeReader) -> Vec<u8> {
        if matches!(self, Self::Late | Self::NonBlocking) {
            std::thread::sleep(Duration::from_millis(300));
        }
        let mut all = Vec::new();
        while (&mut pipe).take(20_001).read_to_end(&mut all).unwrap() > 0 {
            if self == Self::Slow {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        all
    }
}

/// Each rank's lines, without their labels.
fn by_label(shown: &[u8], ranks: usize) -> Vec<Vec<u8>> {
    let mut texts = vec![Vec::new(); ranks];
    for line in shown.split_inclusive(|&byte| byte == b'\n') {
        let find = |wanted| line.iter().position(|&byte| byte == wanted).expect("a line without a label");
        let (open, close) = (find(b'['), find(b']'));
        for range in str::from_utf8(&line[open + 1..close]).unwrap().split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            for text in &mut texts[first.parse().unwrap()..=last.parse().unwrap()] {
                text.extend_from_slice(&line[close + 2..]);
            }
        }
    }
    texts
}

/// A labelled line that is long, or in which its rank pauses, is ended early when another rank's line comes.
fn is_with_added_newlines(got: &[u8], text: &[u8]) -> bool {
    if got == text {
        return true;
    }
    let mut rest = text;
    for line in got.split_inclusive(|&byte| byte == b'\n') {
        let Some(after) = rest.strip_prefix(line).or_else(|| rest.strip_prefix(line.strip_suffix(b"\n")?)) else {
            return false;
        };
        rest = after;
    }
    rest.is_empty()
}

fn check_seed(seed: u64) {
    let random = &mut Rng::with_seed(seed);
    let (case, sandbox) = (Case::draw(random), Sandbox::new());
    println!("seed {seed}: {case:?}");
    let texts = STREAMS.map(|_| case.texts(random));
    for (stream, texts) in STREAMS.iter().zip(&texts) {
        for (rank, text) in texts.iter().enumerate() {
            sandbox.write(&format!("{stream}.{rank}"), text);
        }
    }
    let shown = case.run(&sandbox);
    // A stream that stays silent gets no file.
    let file = |name: String| fs::read(sandbox.path(&name)).unwrap_or_default();
    for ((stream, texts), shown) in STREAMS.into_iter().zip(&texts).zip(shown) {
        let only = |is_shown: &dyn Fn(usize) -> bool| -> Vec<&[u8]> {
            let is_hidden = |rank| rank == 0 && case.hide_first && case.ranks > 1;
            (0..case.ranks)
                .map(|rank| if is_shown(rank) && !is_hidden(rank) { &texts[rank][..] } else { &[] })
                .collect()
        };
        let in_files = case.rank_files && stream == "out";
        case.check(&shown, &only(&|_| !in_files));
        for (rank, text) in texts.iter().enumerate() {
            if in_files {
                case.check(&file(format!("shown.{rank}")), &only(&|other| other == rank));
            }
            if case.directory {
                assert!(file(format!("kept/rank{rank}.{stream}")) == *text, "rank{rank}.{stream} differs");
            }
        }
    }
}

/// `RANKRUN_TEST_SEEDS=1000` tries more.
#[test]
fn every_byte_arrives_under_any_mix_of_options() {
    let seeds = std::env::var("RANKRUN_TEST_SEEDS").map_or(30, |count| count.parse().unwrap());
    for seed in 0..seeds {
        check_seed(seed);
    }
}

#[test]
fn folding_passes_on_more_than_a_link_takes_in_one_message() {
    let done = Sandbox::new().rankrun(["--fold", "seq", "-f", "%099g", "11000"]).run().success();
    assert!(done.stdout.lines().eq((1..=11_000).map(|line| format!("[0] {line:099}"))));
}

#[test]
fn a_detached_writer_is_waited_for_while_our_reader_stalls() {
    let sandbox = Sandbox::new();
    let (mut reader, writer) = std::io::pipe().unwrap();
    let script = "setsid seq 1000000 2>&- & setsid sleep 600 >&2 &";
    let job = sandbox.rankrun(["sh", "-c", script]).start_with(Stdio::null(), writer);
    // The stall is longer than the time after which a quiet detached process is cut off.
    std::thread::sleep(Duration::from_secs(3));
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert_eq!(text.lines().count(), 1_000_000);
    let done = job.finish().success().stderr_has("(sleep) has left rank 0's session and keeps its stderr open");
    assert!(!done.stderr.contains("seq"), "{done}");
}

#[test]
fn a_ranks_terminal_starts_no_pager() {
    let Some(_) = need("git", "git") else { return };
    let sandbox = Sandbox::new();
    // As a real pager does when it finds no keyboard, this one shows a page and quits.
    let pager = sandbox.script("pager", "#!/bin/sh\nhead -3\n");
    let script =
        "seq 100 >lines; git -c core.pager=./pager -p diff --no-color --no-index /dev/null lines; $PAGER <lines";
    let done = sandbox.rankrun(["sh", "-c", script]).env("PAGER", pager).start_on_terminal().finish();
    done.success().stdout_has("\n+100\r\n").stdout_has("\n100\r\n");
}

#[test]
fn a_progress_bar_shows_while_it_is_redrawn() {
    let sandbox = Sandbox::new();
    let script = r"until [ -e seen ]; do printf '\rbusy'; sleep 0.02; done";
    let mut job = sandbox.rankrun(["sh", "-c", script]).start();
    job.wait_for("busy");
    sandbox.write("seen", "");
    assert!(job.finish().success().stdout.len() < 32 << 10);
}

#[test]
fn an_input_file_that_cannot_be_read_is_not_taken_for_an_empty_one() {
    // Reading the start of a process's memory fails as a bad disk does.
    let unreadable = File::open("/proc/self/mem").unwrap();
    let sandbox = Sandbox::new();
    let job = sandbox.rankrun(["-n", "2", "--stdin", "all", "cat"]).start_with(unreadable, Stdio::piped());
    job.finish().exits(255).stderr_has("cannot read stdin: I/O error");
}

#[test]
fn output_that_is_given_up_after_a_signal_is_reported() {
    let sandbox = Sandbox::new();
    // stdout is full from the start, since how much the rank could write into our buffers varies with timing.
    let (_reader, mut writer) = std::io::pipe().unwrap();
    let capacity = fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap();
    writer.write_all(&vec![0; capacity as usize]).unwrap();
    let script = "trap 'exit 0' TERM; echo unread; echo written >&2; while :; do sleep 0.05; done";
    let mut job = sandbox.rankrun(["-errfile", "said", "sh", "-c", script]).start_with(Stdio::null(), writer);
    eventually("the rank has written", || fs::exists(sandbox.path("said")).unwrap());
    job.signal(Signal::SIGTERM);
    job.wait_for_stderr("the rest of the output was dropped");
    job.finish().exits(255);
}

#[test]
fn a_write_error_that_shows_only_when_the_file_is_closed_fails_the_job() {
    let Some(strace) = need("strace", "strace") else { return };
    let sandbox = Sandbox::new();
    // NFS reports a full quota in this way.
    let quota =
        format!("{strace} -f -o /dev/null -P {} -e inject=close:error=EDQUOT rankrun", sandbox.write("out", ""));
    for (job, name) in [("-outfile out echo text", "out"), ("echo text >out", "stdout")] {
        let done = sandbox.shell(&format!("{quota} {job}")).run().exits(255);
        done.stderr_has(&format!("cannot write to {name}: ")).stderr_has("uota exceeded");
    }
}
