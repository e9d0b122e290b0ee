use std::process::ExitCode;

fn main() -> ExitCode {
    rankrun_launcher::main(std::env::args_os().collect()).into()
}
