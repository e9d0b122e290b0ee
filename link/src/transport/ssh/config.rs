//! Asking `ssh -G` for a host's settings. That is exact, but costs 10 ms, so hosts that the
//! configuration cannot tell apart share one answer.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::rc::Rc;

use rankrun_protocol::transport::Host;
use tokio::sync::{OnceCell, Semaphore};

use super::error::LoginError;
use super::outline::Outline;
use super::settings::{Settings, home};
use crate::transport::command::destination;

const QUERIES_AT_ONCE: usize = 8;

/// The user that was asked for, and the class of the host.
type HostClass = (Option<String>, Vec<bool>);
type Answer = OnceCell<Result<String, LoginError>>;

pub struct Config {
    program: PathBuf,
    args: Vec<OsString>,
    /// The files where they usually are, for use before `ssh` has said which it reads.
    expected: Option<Outline>,
    first: OnceCell<Result<First, LoginError>>,
    shared: RefCell<HashMap<HostClass, Rc<Answer>>>,
    queries: Semaphore,
}

/// The first answer, which also tells what files there are.
struct First {
    host: Host,
    answer: String,
    outline: Outline,
}

impl Config {
    pub fn new(program: PathBuf, args: Vec<OsString>) -> Self {
        let usual = ["/usr/bin/ssh", "/bin/ssh"].map(Path::new).contains(&program.as_path());
        Self {
            program,
            args,
            expected: usual.then(usual_files).flatten(),
            first: OnceCell::new(),
            shared: RefCell::default(),
            queries: Semaphore::new(QUERIES_AT_ONCE),
        }
    }

    /// Whether `ssh -G` is sure to answer with [`Settings::usual`] for `host`, and with nothing that we lack.
    pub fn expects_usual_settings(&self, host: &Host) -> bool {
        self.expected.as_ref().is_some_and(|outline| outline.has_usual_settings(&host.name))
    }

    pub async fn settings(&self, host: &Host) -> Result<Settings, LoginError> {
        destination(host).map_err(LoginError::Fatal)?;
        let first = self.first.get_or_init(|| self.ask_first(host)).await.as_ref().map_err(LoginError::clone)?;
        let class = |host: &Host| Some((host.user.clone(), first.outline.class(&host.name)?));
        let parse = |answer: &str| Settings::parse(answer, &first.outline).map_err(LoginError::NeedsSystemSsh);
        let ask = async || self.ask(host).await.map(|(answer, _)| answer);
        let mut settings = match class(host) {
            _ if *host == first.host => return parse(&first.answer),
            None => return parse(&ask().await?),
            ours if ours == class(&first.host) => parse(&first.answer)?,
            Some(ours) => {
                let answer = self.shared.borrow_mut().entry(ours).or_default().clone();
                parse(answer.get_or_init(ask).await.as_ref().map_err(LoginError::clone)?)?
            }
        };
        settings.hostname.clone_from(&host.name);
        Ok(settings)
    }

    async fn ask_first(&self, host: &Host) -> Result<First, LoginError> {
        let (answer, log) = self.ask(host).await?;
        let files = log.lines().filter_map(|line| line.trim_end().strip_prefix("debug1: Reading configuration data "));
        let outline = read(files.map(PathBuf::from))
            .ok_or(LoginError::NeedsSystemSsh("a configuration file is unreadable".into()))?;
        Ok(First { host: host.clone(), answer, outline })
    }

    /// Returns the settings, and the log that names the files.
    async fn ask(&self, host: &Host) -> Result<(String, String), LoginError> {
        let _permit = self.queries.acquire().await;
        tracing::debug!(host = host.name, "asking ssh -G");
        let mut command = tokio::process::Command::new(&self.program);
        command.args(&self.args).args(["-v", "-G"]).arg(destination(host).map_err(LoginError::Fatal)?);
        match command.stdin(Stdio::null()).kill_on_drop(true).output().await {
            Ok(output) if output.status.success() => {
                let answer = String::from_utf8(output.stdout)
                    .map_err(|_| LoginError::NeedsSystemSsh("a setting is not UTF-8".into()))?;
                Ok((answer, String::from_utf8_lossy(&output.stderr).into_owned()))
            }
            _ => Err(LoginError::NeedsSystemSsh("ssh -G failed".into())),
        }
    }
}

fn usual_files() -> Option<Outline> {
    let included = std::fs::read_dir("/etc/ssh/ssh_config.d").into_iter().flatten().flatten().map(|entry| entry.path());
    let own = Some(home()?.join(".ssh/config")).filter(|file| file.exists());
    read(included.chain(own).chain([PathBuf::from("/etc/ssh/ssh_config")]))
}

/// `None` unless all are plain files that can be read.
fn read(files: impl Iterator<Item = PathBuf>) -> Option<Outline> {
    let mut outline = Outline::default();
    for file in files.filter(|file| file != Path::new("/dev/null")) {
        let bytes = file.is_file().then(|| std::fs::read(&file).ok())??;
        outline.add_file(&String::from_utf8_lossy(&bytes));
    }
    Some(outline)
}
