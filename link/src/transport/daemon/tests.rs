use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::client::{Caller, refusal};
use super::permit::{Permit, UsedPermits};
use super::serve::{Daemon, block_on};
use super::store::{Owner, Store, StoreError};
use super::wire::{Reply, Request, Status};
use crate::transport::secure::{Contact, Key, Listener};

/// The first key pair of RFC 8032.
const SEED: &str = "9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60";
const PUBLIC: &str = "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a";

fn put(directory: &Path, name: &str, text: &str, mode: u32) {
    fs::write(directory.join(name), text).unwrap();
    fs::set_permissions(directory.join(name), fs::Permissions::from_mode(mode)).unwrap();
}

#[test]
fn files_of_version_1_are_read_and_written_alike() {
    let directory = tempfile::tempdir().unwrap();
    let hosts = format!("rankrun-daemons 1\n{PUBLIC} 4001 fd00::2 ann@node2\n{PUBLIC} 4000 10.0.0.1 node1\n");
    put(directory.path(), "user.key", &format!("rankrun-private-key 1\n{SEED}\n"), 0o600);
    put(directory.path(), "daemon.pub", &format!("rankrun-public-key 1\n{PUBLIC}\n"), 0o644);
    put(directory.path(), "hosts", &hosts, 0o600);
    let store = Store::new(directory.path().into(), None);
    for owner in [Owner::User, Owner::Daemon] {
        assert_eq!(store.public_key(owner).unwrap().unwrap().to_string(), PUBLIC);
    }
    let records = store.records().unwrap();
    assert_eq!(records["ann@node2"].to_string(), "port 4001 of fd00::2");
    store.save_records(&records).unwrap();
    assert_eq!(fs::read_to_string(directory.path().join("hosts")).unwrap(), hosts);
}

#[test]
fn the_files_that_the_last_release_wrote_are_read_whole() {
    let stored = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stored/8ce76c7/daemons"));
    let text = |name| fs::read_to_string(stored.join(name)).unwrap();
    let directory = tempfile::tempdir().unwrap();
    for name in ["user.key", "user.pub", "daemon.key", "daemon.pub", "hosts"] {
        put(directory.path(), name, &text(name), 0o600);
    }
    let store = Store::new(directory.path().into(), None);
    for owner in [Owner::User, Owner::Daemon] {
        assert_eq!(store.key(owner).unwrap().unwrap().public(), store.public_key(owner).unwrap().unwrap());
    }
    let records = store.records().unwrap();
    let contacts = Vec::from_iter(records.iter().map(|(host, contact)| format!("{host}: {contact}")));
    assert_eq!(contacts, ["node1: port 4000 of 10.77.0.2", "root@node2: port 4000 of 10.77.0.3"]);
    store.save_records(&records).unwrap();
    assert_eq!(fs::read_to_string(directory.path().join("hosts")).unwrap(), text("hosts"));
}

#[test]
fn messages_of_version_1_keep_their_bytes() {
    let status = Status { version: "v".into(), build: "b".into(), pid: 7, jobs: 2, uptime_seconds: 9 };
    let permit = Some(Permit { serial: [b's'; 16], expires: 5, signature: b"x".into() });
    let requests = [Request::Status, Request::Stop, Request::Start { build: "b".into(), permit }];
    let replies = [Reply::Status(status), Reply::Started, Reply::Unauthorized, Reply::Failed("f".into())];
    assert_eq!(postcard::to_stdvec(&requests).unwrap(), b"\0\x01\x02\x01b\x01ssssssssssssssss\x05\x01x");
    assert_eq!(postcard::to_stdvec(&replies).unwrap(), b"\0\x01v\x01b\x07\x02\x09\x01\x02\x03\x01f");
}

#[test]
fn keys_are_made_once_and_for_their_owner_alone() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::new(directory.path().join("new"), None);
    let keys: Vec<_> = std::thread::scope(|scope| {
        let racers: Vec<_> = (0..4).map(|_| scope.spawn(|| store.key_or_new(Owner::User).unwrap().public())).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    assert_eq!(keys, [store.public_key(Owner::User).unwrap().unwrap(); 4]);
    let mode = |name| store.directory().join(name).metadata().unwrap().mode() & 0o777;
    assert_eq!((mode("."), mode("user.key"), store.directory().read_dir().unwrap().count()), (0o700, 0o600, 2));
}

#[test]
fn files_that_cannot_be_trusted_are_refused() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::new(directory.path().into(), None);
    let key_error = |text: &str, mode| {
        put(directory.path(), "user.key", text, mode);
        store.key(Owner::User).err().unwrap()
    };
    assert!(matches!(key_error(&format!("rankrun-private-key 1\n{SEED}\n"), 0o640), StoreError::Exposed(_)));
    assert!(matches!(key_error("rankrun-private-key 2\nnew\n", 0o600), StoreError::Newer(_)));
    assert!(matches!(key_error("rankrun-private-key 1\nshort\n", 0o600), StoreError::Damaged(_)));
    assert!(matches!(key_error("", 0o600), StoreError::Damaged(_)));
    put(directory.path(), "hosts", "rankrun-daemons 1\n", 0o666);
    assert!(matches!(store.records(), Err(StoreError::Exposed(_))));
}

#[test]
fn a_permit_is_good_once_for_one_daemon_and_a_short_time() {
    let (user, daemon, other) = (Key::generate(), Key::generate().public(), Key::generate().public());
    let (now, mut spent) = (SystemTime::now(), UsedPermits::default());
    let permit = Permit::issue(&user, daemon, now);
    let later = now + Duration::from_secs(3600);
    assert!(!spent.redeem(&permit, other, daemon, now));
    assert!(!spent.redeem(&permit, user.public(), other, now));
    assert!(!spent.redeem(&permit, user.public(), daemon, later));
    assert!(!spent.redeem(&Permit { expires: u64::MAX, ..permit.clone() }, user.public(), daemon, later));
    assert!(spent.redeem(&permit, user.public(), daemon, now));
    assert!(!spent.redeem(&permit, user.public(), daemon, now));
}

#[test]
fn a_daemon_obeys_only_its_user_and_names_another_build() {
    let (user, key) = (Key::generate(), Key::generate());
    let test = async {
        let listener = Listener::bind(&key, Some(Ipv4Addr::LOCALHOST.into()), None).unwrap();
        let contact = [Contact { names: vec!["127.0.0.1".into()], port: listener.port(), key: key.public() }];
        let running = tokio::task::spawn_local(Daemon::new(&key, user.public()).run(listener));
        let ask = async |key: &Key, request| Caller::new(key.clone()).unwrap().ask(&contact, &request).await.unwrap().1;
        let start = |permit| Request::Start { build: "other".into(), permit };

        let stranger = Key::generate();
        let forged = Permit::issue(&stranger, key.public(), SystemTime::now());
        for request in [Request::Status, Request::Stop, start(None), start(Some(forged))] {
            assert_eq!(ask(&stranger, request).await, Reply::Unauthorized);
        }
        let permit = Permit::issue(&user, key.public(), SystemTime::now());
        let problem = refusal(ask(&stranger, start(Some(permit.clone()))).await).problem;
        assert!(problem.starts_with("its daemon is another build"), "{problem}");
        assert_eq!(ask(&stranger, start(Some(permit))).await, Reply::Unauthorized);

        assert!(matches!(ask(&user, Request::Stop).await, Reply::Status(Status { jobs: 0, .. })));
        running.await.unwrap();
    };
    block_on(test).unwrap();
}
