//! Fuzz targets for what is said before a link opens.

use std::ffi::OsString;

use rankrun_fuzz::run;
use tokio::sync::{mpsc, watch};

use super::Reporter;
use super::callback::Invitation;
use super::greeting::{Remark, greet};
use super::quic::PublicKey;
use super::transcript::Transcript;

#[test]
fn greetings() {
    let remarks = [
        Remark::Ready(crate::build_id().into()),
        Remark::Calling(PublicKey([7; 32])),
        Remark::Want("Plan9 mips".into()),
        Remark::Missing,
        Remark::Terminal,
        Remark::NoStdin,
    ];
    let before = format!("Welcome\n{}{}", Remark::Probe.line(), Remark::Unfit("/tmp: it is full".into()).line());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    run(remarks.map(|remark| before.clone() + &remark.line()), |input| {
        let reporter =
            Reporter { events: mpsc::channel(1).0, wanted: watch::channel(()).1, alarms: Default::default() };
        runtime.block_on(greet(input.bytes, tokio::io::sink(), &Transcript::new(0, &reporter)))
    });
}

#[test]
fn invitations() {
    let key = PublicKey([7; 32]);
    run([format!("--control-port login:7000 --also 10.0.0.1,::1 --key {key} --token 5a --proxy-id 3")], |input| {
        let invitation = Invitation::parse(&input.text().split(' ').map(OsString::from).collect::<Vec<_>>())?;
        let words: Vec<_> = invitation.words().into_iter().skip(1).map(OsString::from).collect();
        assert_eq!(Invitation::parse(&words).as_ref(), Some(&invitation));
        Some(invitation)
    });
}
