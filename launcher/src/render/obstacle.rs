//! Why a host cannot start its ranks, and what to do about it.

use nix::errno::Errno;
use rankrun_protocol::Problem;
use rankrun_protocol::report::Obstacle;

use super::words;

pub fn explain(obstacle: &Obstacle) -> Problem {
    match obstacle {
        Obstacle::Directory { path, errno } => {
            let path = words::printable(path.as_encoded_bytes());
            let problem = format!("cannot enter the directory {path}: {}", Errno::from_raw(*errno).desc());
            Problem::new(problem, "Choose one that every host has, with -wdir.")
        }
        Obstacle::Program { name, errno } => {
            let (name, errno) = (words::printable(name.as_encoded_bytes()), Errno::from_raw(*errno));
            let remedy = match errno {
                Errno::ENOENT if !name.contains('/') => {
                    format!("It is not on PATH there. For a program in the working directory, write ./{name}.")
                }
                Errno::ENOENT => {
                    "Check the path, and a script's #! line. --stage copies a program to hosts that lack it.".into()
                }
                Errno::EACCES => "Check that it is a file that you may execute (chmod +x).".into(),
                Errno::ENOEXEC => {
                    "A script needs a #! line, and a binary must be built for that host's processor.".into()
                }
                Errno::ETXTBSY => "It is still being written. Wait for the build or the copy to finish.".into(),
                Errno::E2BIG => "Shorten the arguments or the environment.".into(),
                Errno::EAGAIN | Errno::ENOMEM | Errno::EMFILE | Errno::ENFILE => {
                    "Start fewer ranks on that host, or raise its limits (ulimit -u, ulimit -n).".into()
                }
                _ => String::new(),
            };
            Problem::new(format!("cannot run {name}: {}", errno.desc()), remedy)
        }
        Obstacle::Other(problem) => problem.clone(),
    }
}
