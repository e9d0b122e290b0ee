//! Fuzz targets for what is said before a link opens.

use std::ffi::OsString;

use rankrun_fuzz::run;
use tokio::sync::{mpsc, watch};

use super::bootstrap::greeting::{HandshakeLine, greet};
use super::bootstrap::transcript::Transcript;
use super::callback::CallbackArgs;
use super::interface::Reporter;
use super::secure::PublicKey;

#[test]
fn greetings() {
    let lines = [
        HandshakeLine::Ready(crate::build_id().into()),
        HandshakeLine::Calling(PublicKey([7; 32])),
        HandshakeLine::Want("Plan9 mips".into()),
        HandshakeLine::Missing,
        HandshakeLine::Terminal,
        HandshakeLine::NoStdin,
    ];
    let before =
        format!("Welcome\n{}{}", HandshakeLine::Probe.text(), HandshakeLine::Unfit("/tmp: it is full".into()).text());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    run(lines.map(|line| before.clone() + &line.text()), |input| {
        let reporter =
            Reporter { events: mpsc::channel(1).0, finished: watch::channel(()).1, wake_sockets: Default::default() };
        runtime.block_on(greet(input.bytes, tokio::io::sink(), &Transcript::new(0, &reporter)))
    });
}

#[test]
fn callback_arguments() {
    let key = PublicKey([7; 32]);
    run([format!("--control-port login:7000 --also 10.0.0.1,::1 --key {key} --token 5a --proxy-id 3")], |input| {
        let args = CallbackArgs::parse(&input.text().split(' ').map(OsString::from).collect::<Vec<_>>())?;
        let words: Vec<_> = args.words().into_iter().skip(1).map(OsString::from).collect();
        let args = CallbackArgs { secret_file: None, ..args };
        assert_eq!(CallbackArgs::parse(&words).as_ref(), Some(&args));
        Some(args)
    });
}
