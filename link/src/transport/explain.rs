//! Why a host was not reached, and what to do about it, in the user's terms.

use std::ffi::OsStr;
use std::io;

use rankrun_protocol::Problem;

use super::LOGIN_LIMIT;

const TRY_BY_HAND: &str = "Check that `ssh HOST true`, or the same with your launcher, works without a question.";
const INSTALL: &str = "Install this build of rankrun there, at the same path or on the PATH";

/// Why `ssh` did not log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    RevokedKey,
    ChangedKey,
    UnknownKey,
    Denied,
    UnknownName,
    NoServer,
    Unreachable,
    /// The server hung up before the key exchange, as it does past `MaxStartups`.
    Busy,
}

impl Refusal {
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
            ("_exchange_identification: ", Self::Busy),
        ];
        // A server that says anything before it hangs up, as pam_slurm_adopt does, has its reasons.
        let hung_up =
            |line: &str| ["Connection closed by ", "Connection reset by "].iter().any(|s| line.starts_with(s));
        let wordless = (!text.is_empty() && text.lines().all(hung_up)).then_some(Self::Busy);
        signs.into_iter().find(|(sign, _)| text.contains(sign)).map(|(_, refusal)| refusal).or(wordless)
    }

    /// Whether `ssh` might get in if it could ask the user.
    pub fn is_question(self) -> bool {
        matches!(self, Self::UnknownKey | Self::Denied)
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let (problem, remedy) = match refusal {
            Refusal::RevokedKey => {
                ("the host key is revoked", "Do not use the host until its administrator replaces the key.")
            }
            Refusal::ChangedKey => (
                "the host key has changed",
                "Ask the administrator why. If the change is genuine, run `ssh-keygen -R HOST`, then `ssh HOST true`.",
            ),
            Refusal::UnknownKey => (
                "the host key is not known",
                "Run `ssh HOST true` once and check the fingerprint, or add the key to ~/.ssh/known_hosts.",
            ),
            Refusal::Denied => (
                "the SSH login was refused",
                "Check the user name. Load your key with `ssh-add`, or install it with `ssh-copy-id HOST`.",
            ),
            Refusal::UnknownName => ("the host name does not resolve", "Check its spelling in the host list."),
            Refusal::NoServer => ("the connection was refused", "Check that sshd runs there, and on which port."),
            Refusal::Unreachable => (
                "the host cannot be reached",
                "Check that it is up and on the network, or leave it out of the host list.",
            ),
            Refusal::Busy => (
                "the SSH server keeps closing the connection",
                "Check its log: it may be overloaded (MaxStartups), or closed to this machine.",
            ),
        };
        Self::new(problem, remedy)
    }
}

pub fn unanswered(text: &str) -> Problem {
    Problem::new(
        format!("the login got no answer for {} s{}", LOGIN_LIMIT.as_secs(), last_words(text)),
        format!("{TRY_BY_HAND} A shell start-up file must not wait for input."),
    )
}

/// `ending` tells how the command ended, such as "exit status: 1".
pub fn ended(ending: &str, text: &str) -> Problem {
    Problem::new(format!("the proxy did not start ({ending}){}", last_words(text)), TRY_BY_HAND)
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

pub fn resources(error: &io::Error) -> Problem {
    Problem::new(
        format!("cannot set up the link: {}", reason(error)),
        "Raise the limits on open files and processes (ulimit -n, -u), or lower --fanout.",
    )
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
        format!("the copy of rankrun does not run there ({ending}){}", last_words(text)),
        "Use a rankrun that was built against the oldest C library among the hosts.",
    )
}

/// The system's words for an error, without its number.
pub fn reason(error: &io::Error) -> String {
    error.raw_os_error().map_or_else(|| error.to_string(), |errno| nix::Error::from_raw(errno).desc().into())
}

/// The end of `text`, fit to follow a problem on its line.
pub fn last_words(text: &str) -> String {
    let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let tidy = |line: &&str| line.chars().filter(|c| !c.is_control()).take(300).collect::<String>();
    let last: Vec<String> = lines[lines.len().saturating_sub(3)..].iter().map(tidy).collect();
    if last.is_empty() { String::new() } else { format!(": {}", last.join("; ")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_that_hangs_up_without_a_word_is_busy() {
        let closed = "Connection closed by 10.0.0.1 port 22\r\n";
        assert_eq!(Refusal::recognise(closed), Some(Refusal::Busy));
        assert_eq!(Refusal::recognise(&format!("Access denied by pam_slurm_adopt\n{closed}")), None);
        assert_eq!(Refusal::recognise(""), None);
    }
}
