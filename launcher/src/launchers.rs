//! The values of `-launcher`. Each is one row of [`LAUNCHERS`], from which its help, completions and behaviour follow.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rankrun_link::find_program;
use rankrun_protocol::transport::{CommandForm, Method, Srun, Tmrsh};

#[derive(Debug)]
pub struct Launcher {
    pub name: &'static str,
    pub method: fn(Choices) -> Method,
    /// The variables that it sets on each host, which ours must not override. A final `*` stands for any ending.
    pub host_variables: &'static [&'static str],
    /// It belongs to a batch system, whose `host_variables` a rank keeps even under `-genvnone`.
    pub is_batch: bool,
    /// It gives the proxies a copy of our environment.
    pub passes_environment: bool,
    /// Its batch system suspends a job by stopping the first host alone, so the others hear nothing for that long.
    pub suspends_first_host: bool,
    pub forks: Forks,
}

/// Which hosts are started directly on this machine, without the launcher.
#[derive(Clone, Copy, Debug)]
pub enum Forks {
    None,
    ThisMachine,
    All,
}

/// What the user has said about the launcher's command.
pub struct Choices<'a> {
    /// `-launcher-exec`.
    pub program: Option<OsString>,
    /// `HYDRA_LAUNCHER_EXTRA_ARGS`.
    pub extra_args: Vec<OsString>,
    pub forwards_x11: bool,
    /// The launcher was asked for by name, and is not merely the batch system's default.
    pub is_named: bool,
    pub variable: &'a dyn Fn(&str) -> Option<PathBuf>,
}

pub const SSH: Launcher = Launcher {
    name: "ssh",
    method: |choices| {
        if choices.program.is_none() && choices.extra_args.is_empty() && !choices.forwards_x11 {
            return Method::Ssh;
        }
        let x11 = if choices.forwards_x11 { "-X" } else { "-x" };
        choices.shell_command(None, "ssh", &[x11])
    },
    host_variables: &["DISPLAY"],
    is_batch: false,
    passes_environment: false,
    suspends_first_host: false,
    forks: Forks::ThisMachine,
};

pub const DAEMONS: Launcher = Launcher { name: "quic", method: |_| Method::Daemon, ..SSH };

pub const SLURM: Launcher = Launcher {
    name: "slurm",
    method: |choices| {
        let program = choices.find(None, "srun");
        Method::Slurm(Srun { program, args: choices.extra_args, name_nodes: true, groups: Vec::new() })
    },
    host_variables: &["SLURM_*", "SLURMD_*", "SBATCH_*"],
    is_batch: true,
    passes_environment: true,
    suspends_first_host: false,
    forks: Forks::None,
};

#[rustfmt::skip]
pub const LSF: Launcher = Launcher {
    name: "lsf",
    // Hydra passes `-n` here. We must not, since it would close the stdin that carries the link.
    method: |choices| choices.shell_command((choices.variable)("LSF_BINDIR"), "blaunch", &[]),
    host_variables: &[
        "DISPLAY", "PATH", "LD_LIBRARY_PATH", "HOME", "PWD", "TMPDIR", "HOSTTYPE", "SPOOLDIR", "LS_EXEC_T",
        "LSB_*", "LSF_*", "EGO_*",
    ],
    forks: Forks::ThisMachine,
    ..SLURM
};

#[rustfmt::skip]
pub const SGE: Launcher = Launcher {
    name: "sge",
    method: |choices| {
        let root_and_arch = (choices.variable)("SGE_ROOT").zip((choices.variable)("ARC"));
        let directory = root_and_arch.map(|(root, arch)| root.join("bin").join(arch));
        choices.shell_command(directory, "qrsh", &["-inherit", "-V"])
    },
    host_variables: &[
        "DISPLAY", "PATH", "HOME", "HOSTNAME", "USER", "LOGNAME", "SHELL", "TZ", "TMP", "TMPDIR", "ARC",
        "ENVIRONMENT", "JOB_ID", "JOB_NAME", "JOB_SCRIPT", "NHOSTS", "NQUEUES", "NSLOTS", "PE", "PE_HOSTFILE",
        "QUEUE", "REQUEST", "RESTARTED", "SGE_*",
    ],
    suspends_first_host: true,
    ..LSF
};

pub const PBS: Launcher = Launcher {
    name: "pbs",
    method: |choices| {
        let program = choices.find(None, "pbs_tmrsh");
        Method::Pbs(Tmrsh { program, args: choices.extra_args, falls_back_to_ssh: !choices.is_named })
    },
    host_variables: &["PBS*"],
    is_batch: true,
    ..SSH
};

pub const LAUNCHERS: &[Launcher] = &[
    SSH,
    Launcher { name: "rsh", method: |choices| choices.shell_command(None, "rsh", &[]), ..SSH },
    Launcher { name: "fork", method: |_| Method::Local, host_variables: &[], forks: Forks::All, ..SSH },
    DAEMONS,
    SLURM,
    LSF,
    SGE,
    PBS,
    Launcher { name: "manual", method: |_| Method::Manual, host_variables: &[], forks: Forks::None, ..SSH },
];

pub const NAMES: [&str; LAUNCHERS.len()] = {
    let mut names = [""; LAUNCHERS.len()];
    let mut index = 0;
    while index < names.len() {
        names[index] = LAUNCHERS[index].name;
        index += 1;
    }
    names
};

impl Choices<'_> {
    /// The user's program, or else `name` in `directory` if it is there, or else `name` on the `PATH`.
    fn find(&self, directory: Option<PathBuf>, name: &str) -> OsString {
        let installed = directory.and_then(|directory| find_program(directory.join(name), None, Path::new("")).ok());
        self.program.clone().or(installed.map(Into::into)).unwrap_or_else(|| name.into())
    }

    fn shell_command(&self, directory: Option<PathBuf>, name: &str, first_args: &[&str]) -> Method {
        let args = first_args.iter().map(OsString::from).chain(self.extra_args.iter().cloned()).collect();
        Method::Command { program: self.find(directory, name), args, form: CommandForm::Shell }
    }
}
