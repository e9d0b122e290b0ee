//! Fuzz targets for frames and the daemons' files. Those for logins are beside the transports.

use std::io::IoSlice;

use rankrun_fuzz::run;
use rankrun_protocol::traffic::Class;

use crate::channel::Channel;
use crate::frame::{FrameError, Kind};
use crate::transport::daemon::Store;

/// The messages, and the error that ended them.
fn receive<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Option<FrameError>, Vec<Vec<u8>>) {
    let (mut channel, mut messages) = (Channel::default(), Vec::new());
    for piece in pieces.into_iter().flat_map(|piece| piece.chunks(64 << 10)) {
        let mut rest = piece;
        while !rest.is_empty() {
            let buffer = channel.buffer();
            let count = rest.len().min(buffer.capacity() - buffer.len());
            assert!(count > 0, "there is always room to read");
            buffer.extend_from_slice(rest.split_off(..count).unwrap());
            loop {
                match channel.poll_message() {
                    Ok(Some(message)) => messages.push(message.to_vec()),
                    Ok(None) => break,
                    Err(error) => return (Some(error), messages),
                }
            }
        }
    }
    (None, messages)
}

#[test]
fn frames() {
    let mut sender = Channel::default();
    for class in Class::ALL {
        sender.send(class, "message".into());
    }
    let mut slices = [IoSlice::new(&[]); 8];
    sender.poll_transmit(&mut slices);
    let mut sample: Vec<u8> = slices.iter().flat_map(|slice| slice.to_vec()).collect();
    let (part, end, credit) = (Kind::Part(Class::Bulk), Kind::End(Class::Bulk), Kind::Credit(Class::Input));
    for (kind, body) in [(part, "first"), (Kind::Heartbeat, ""), (credit, "\0\0\x01\0"), (end, "last")] {
        kind.write_header(body.len(), &mut sample);
        sample.extend(body.bytes());
    }
    assert_eq!(receive([&sample[..]]).1.last().unwrap(), b"firstlast");
    run([sample], |input| {
        let whole = receive([input.bytes]);
        assert_eq!(whole, receive(input.pieces()));
        (whole.0, vec![(); whole.1.len()])
    });
}

#[test]
fn daemon_records() {
    let (directory, key) = (tempfile::tempdir().unwrap(), "5a".repeat(32));
    run([format!("rankrun-daemons 1\n{key} 20000 10.0.0.1 node1\n{key} 1 ::1 ann@node2\n")], |input| {
        let _ = std::os::unix::fs::symlink(input.path, directory.path().join("hosts"));
        Store::new(directory.path().into(), None).recorded_hosts()
    });
}
