//! Why a host was not reached, and what to do about it, in the user's terms.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;

use rankrun_protocol::Problem;

use super::timeouts::LOGIN_TIMEOUT;
use crate::os_error::reason;

const TRY_BY_HAND: &str = "Check that `ssh HOST true`, or the same with your launcher, works without a question.";
const OWN_COMPLAINT: &str = "That comes from the launcher command or the login. Check the host list, HYDRA_LAUNCHER_EXTRA_ARGS and start-up files.";
pub const RUN_WITH_LOG: &str = "Run again with RANKRUN_LOG=debug to see how far it gets.";
const INSTALL: &str = "Install this build of rankrun there, at the same path or on the PATH";

/// Why `ssh` did not log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SshFailure {
    RevokedKey,
    ChangedKey,
    UnknownKey,
    Denied,
    UnknownName,
    NoServer,
    Unreachable,
    /// The server hung up before the key exchange, as it does past `MaxStartups` or under `PerSourcePenalties`.
    Busy,
}

impl SshFailure {
    /// Reads what OpenSSH's client printed.
    pub fn recognise(text: &str) -> Option<Self> {
        let signs = [
            ("REVOKED HOST KEY", Self::RevokedKey),
            ("revoked by file", Self::RevokedKey),
            ("IDENTIFICATION HAS CHANGED", Self::ChangedKey),
            ("Host key verification failed", Self::UnknownKey),
            ("Permission denied (", Self::Denied),
            ("Too many authentication failures", Self::Denied),
            ("Could not resolve hostname", Self::UnknownName),
            ("Connection refused", Self::NoServer),
            ("No route to host", Self::Unreachable),
            ("Network is unreachable", Self::Unreachable),
            ("Connection timed out", Self::Unreachable),
        ];
        if let Some((_, failure)) = signs.into_iter().find(|(sign, _)| text.contains(sign)) {
            return Some(failure);
        }
        // A hang-up that comes with any other message, such as pam_slurm_adopt's or a ProxyCommand's, is not retried.
        let hang_ups = ["Connection closed by ", "Connection reset by ", "_exchange_identification: "];
        let is_hang_up = |line: &str| hang_ups.iter().any(|sign| line.contains(sign));
        (text.lines().any(is_hang_up) && significant_lines(text).all(is_hang_up)).then_some(Self::Busy)
    }

    /// Whether `ssh` might get in if it could ask the user.
    pub fn is_question(self) -> bool {
        matches!(self, Self::UnknownKey | Self::Denied)
    }

    /// The error for `host`. The first complaint in `text` is added if it is about something else, such as a
    /// jump host or a key file. One that names the host adds nothing, and would keep equal errors from folding.
    pub fn explain(self, text: &str, host: &str) -> Problem {
        let mut error = Problem::from(self);
        let names_host = |line: &str| line.split([' ', '@']).any(|word| word.trim_end_matches(':') == host);
        if matches!(self, Self::Denied | Self::UnknownName | Self::NoServer | Self::Unreachable)
            && let Some(first) = significant_lines(text).find(|line| is_complaint(line))
            && !names_host(first)
        {
            error.problem += &quote_complaint(first);
        }
        error
    }
}

impl From<SshFailure> for Problem {
    fn from(refusal: SshFailure) -> Self {
        let (problem, remedy) = match refusal {
            SshFailure::RevokedKey => {
                ("the host key is revoked", "Do not use the host until its administrator replaces the key.")
            }
            SshFailure::ChangedKey => (
                "the host key has changed",
                "Ask the administrator why. If the change is genuine, run `ssh-keygen -R HOST`, then `ssh HOST true`.",
            ),
            SshFailure::UnknownKey => (
                "the host key is not known",
                "Run `ssh HOST true` once and check the fingerprint, or add the key to ~/.ssh/known_hosts.",
            ),
            SshFailure::Denied => (
                "the SSH login was refused",
                "Check the user name. Load your key with `ssh-add`, or install it with `ssh-copy-id HOST`.",
            ),
            SshFailure::UnknownName => ("the host name does not resolve", "Check its spelling in the host list."),
            SshFailure::NoServer => ("the connection was refused", "Check that sshd runs there, and on which port."),
            SshFailure::Unreachable => (
                "the host cannot be reached",
                "Check that it is up and on the network, or leave it out of the host list.",
            ),
            SshFailure::Busy => (
                "the SSH server keeps closing the connection",
                "Check its log: it may be overloaded (MaxStartups), or refuse this machine for some minutes after \
                 failed logins (PerSourcePenalties).",
            ),
        };
        Self::new(problem, remedy)
    }
}

pub fn unanswered(text: &str) -> Problem {
    Problem::new(
        format!("the login got no answer for {} s{}", LOGIN_TIMEOUT.as_secs(), quote_complaint(text)),
        format!("{TRY_BY_HAND} A shell start-up file must not wait for input."),
    )
}

/// `ending` tells how the command ended, such as "exit status: 1".
pub fn ended(ending: &str, text: &str) -> Problem {
    if text.contains("didn't accept task") {
        return Problem::new(
            "Grid Engine refused to start a task there",
            "Use only the job's own hosts, and a parallel environment with control_slaves TRUE (see `qconf -sp $PE`). \
             Without one, pass -launcher ssh.",
        );
    }
    let complaint = quote_complaint(text);
    let remedy = if complaint.is_empty() { TRY_BY_HAND } else { OWN_COMPLAINT };
    Problem::new(format!("the proxy did not start ({ending}){complaint}"), remedy)
}

pub fn cannot_run(program: &OsStr, error: &io::Error) -> Problem {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => Problem::new(
            format!("cannot run {}: {}", program.display(), reason(error)),
            "Install it, or choose another way to reach hosts with -launcher or -launcher-exec.",
        ),
        _ => resources(error),
    }
}

/// A limit of this host keeps a link from being set up.
pub fn resources(error: &io::Error) -> Problem {
    Problem::new(format!("cannot set up the link: {}", reason(error)), "Raise that limit, or lower --fanout.")
}

pub fn bad_name() -> Problem {
    Problem::new("a host or user name cannot begin with '-'", "Check the host list.")
}

pub fn terminal() -> Problem {
    Problem::new(
        "the launcher gave the proxy a terminal, which would garble its link",
        "Remove -t from the launcher's arguments, or RequestTTY from the SSH configuration.",
    )
}

pub fn no_stdin() -> Problem {
    Problem::new("the launcher passes no stdin to the proxy", "Remove -n from the launcher's arguments.")
}

pub fn other_build() -> Problem {
    Problem::new("its rankrun is another build, and copying is turned off", format!("{INSTALL}."))
}

/// `unfit` has a line for each directory that would not take a copy.
pub fn missing(unfit: &[String]) -> Problem {
    if unfit.is_empty() {
        return Problem::new("rankrun is not installed, and copying is turned off", format!("{INSTALL}."));
    }
    Problem::new(
        format!("no directory can hold a copy of rankrun ({})", unfit.join("; ")),
        format!("{INSTALL}, or point XDG_CACHE_HOME there at a directory with room that allows programs."),
    )
}

pub fn other_platform(theirs: &str, ours: &str) -> Problem {
    Problem::new(
        format!("the host is {theirs}, and this rankrun is built for {ours}"),
        "Start the job from a host of that kind: all hosts of a job run one build.",
    )
}

pub fn copy_does_not_run(ending: &str, text: &str) -> Problem {
    Problem::new(
        format!("the copy of rankrun does not run there ({ending}){}", quote_complaint(text)),
        "Use a rankrun that was built against the oldest C library among the hosts.",
    )
}

/// A proxy was started and has not called back at `contact`. `text` is what its starter printed.
pub fn no_call(problem: &str, text: &str, contact: &impl Display) -> Problem {
    let complaint = quote_complaint(text);
    let remedy = if ["execve()", "not found", "error while loading"].iter().any(|sign| complaint.contains(sign)) {
        "The host needs rankrun at the same path, or on its PATH with -hybrid-hosts.".into()
    } else if complaint.is_empty() || complaint.contains("cannot call the launcher at") {
        format!("The host must reach {contact} by UDP or TCP (see -iface, -localhost and MPIEXEC_PORT_RANGE).")
    } else {
        OWN_COMPLAINT.into()
    };
    Problem::new(format!("{problem}{complaint}"), remedy)
}

/// As [`no_call`], where `text` cannot hold the proxy's own complaint.
pub fn no_call_from_pbs_task(problem: &str, text: &str, contact: &impl Display) -> Problem {
    if !text.trim().is_empty() {
        return no_call(problem, text, contact);
    }
    let remedy = format!(
        "The PBS job's error file says why. The host needs rankrun and your home directory at the same paths, \
         and must reach {contact}. -launcher ssh needs none of that."
    );
    Problem::new(problem, remedy)
}

/// Whether `text`, which came from outside a link, has more in it than the notices of `ssh` itself.
pub fn has_login_text(text: &[u8]) -> bool {
    significant_lines(&String::from_utf8_lossy(text)).next().is_some()
}

fn significant_lines(text: &str) -> impl Iterator<Item = &str> {
    // OpenSSH 10.1 and later print three lines that begin with `**` about a server's key exchange.
    let notices = ["Warning: Permanently added ", "** WARNING: connection is", "** This session", "** The server"];
    let is_notice = move |line: &str| notices.iter().any(|notice| line.starts_with(notice));
    text.lines().map(str::trim).filter(move |line| !line.is_empty() && !is_notice(line))
}

fn is_complaint(line: &str) -> bool {
    #[rustfmt::skip]
    const SIGNS: &[&str] = &[
        "error", "fatal", "fail", "denied", "refused", "cannot", "can't", "could not", "unable", "unknown", "illegal",
        "unrecognized", "invalid", "bad ", "not found", "no such", "no route", "unreachable", "timed out", "rankrun:",
    ];
    let line = line.to_lowercase();
    // `ssh` calls a server UNKNOWN when it hangs up behind a jump host, which is a consequence and no cause.
    !line.contains("warning") && !line.contains("closed by unknown") && SIGNS.iter().any(|sign| line.contains(sign))
}

/// The lines of a failed command's `text` that say why, fit to follow a problem on its line.
///
/// The first complaint is the cause. A login's greeting may stand before it, and consequences or a
/// usage text after it. The last line is always among those chosen, in case no sign of a complaint fits it.
pub fn quote_complaint(text: &str) -> String {
    let mut lines: Vec<&str> = significant_lines(text).collect();
    if let Some(usage) = lines.iter().position(|line| line.to_lowercase().starts_with("usage:")) {
        lines.truncate(usage.max(1));
    }
    let Some((last, earlier)) = lines.split_last() else { return String::new() };
    let mut chosen: Vec<&str> = earlier.iter().copied().filter(|line| is_complaint(line)).take(2).collect();
    if chosen.is_empty() && !is_complaint(last) {
        chosen.extend(&earlier[earlier.len().saturating_sub(2)..]);
    }
    chosen.push(last);
    chosen.dedup();
    let printable = |line: &str| line.chars().filter(|c| !c.is_control()).take(300).collect::<String>();
    format!(": {}", chosen.into_iter().map(printable).collect::<Vec<_>>().join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_that_hangs_up_without_a_word_is_busy() {
        let closed = "Connection closed by 10.0.0.1 port 22\r\n";
        assert_eq!(SshFailure::recognise(closed), Some(SshFailure::Busy));
        assert_eq!(SshFailure::recognise(&format!("Access denied by pam_slurm_adopt\n{closed}")), None);
        assert_eq!(SshFailure::recognise(""), None);
    }

    #[test]
    fn the_first_complaint_is_quoted() {
        for (text, quoted) in [
            ("", ""),
            ("unknown option -- -\nusage: ssh [-46]\n  [-b address]\n  [-c cipher]\n", ": unknown option -- -"),
            ("usage: hop host\n  more\n", ": usage: hop host"),
            ("Welcome\nto\nthe cluster\nsh: 1: x: not found\n", ": sh: 1: x: not found"),
            ("error: a\nerror: b\nerror: c\nerror: d\nbye\n", ": error: a; error: b; bye"),
            ("one\ntwo\nthree\nno slots\x07 left\n", ": two; three; no slots left"),
            ("Warning: Permanently added 'n1' (ED25519) to the list of known hosts.\r\n", ""),
        ] {
            assert_eq!(quote_complaint(text), quoted);
        }
    }

    #[test]
    fn a_complaint_about_something_other_than_the_host_is_kept() {
        let problem = |text| SshFailure::recognise(text).unwrap().explain(text, "n1").problem;
        assert_eq!(problem("ann@n1: Permission denied (publickey)."), "the SSH login was refused");
        assert_eq!(
            problem("ssh: connect to host n10 port 22: Connection refused\nConnection closed by UNKNOWN port 65535"),
            "the connection was refused: ssh: connect to host n10 port 22: Connection refused"
        );
        assert_eq!(
            problem(
                "@ WARNING: UNPROTECTED @\nLoad key \"k\": bad permissions\nann@n1: Permission denied (publickey)."
            ),
            "the SSH login was refused: Load key \"k\": bad permissions"
        );
    }
}
