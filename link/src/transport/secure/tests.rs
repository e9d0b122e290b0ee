//! Connections on loopback. A peer that must die without a word runs on a runtime of its own.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(30);

fn listen(key: &Key, port: Option<u16>) -> (Listener<String>, Contact) {
    let listener = Listener::bind(key, Some(Ipv4Addr::LOCALHOST.into()), port.map(|port| (port, port))).unwrap();
    let contact = Contact { names: vec!["127.0.0.1".into()], port: listener.port(), key: key.public() };
    (listener, contact)
}

/// The caller's connection, and the listener's view of the call.
async fn call(listener: &mut Listener<String>, contact: &Contact) -> (Connection, Call<String>) {
    let key = Key::generate();
    let dial = async {
        let mut connection = Dialer::new(key.clone()).unwrap().dial(contact, TIMEOUT).await.unwrap();
        connection.send(&"hello").await.unwrap();
        connection
    };
    let (connection, call) =
        tokio::time::timeout(2 * TIMEOUT, async { tokio::join!(dial, listener.accept()) }).await.unwrap();
    assert_eq!((call.key, call.message.as_str()), (key.public(), "hello"));
    (connection, call)
}

async fn assert_carries_both_ways(one: Connection, other: Connection) {
    let (mut near, near_inner) = UnixStream::pair().unwrap();
    let (far, far_inner) = UnixStream::pair().unwrap();
    let sent: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect();
    let expected = sent.clone();
    let mut writer = near.try_clone().unwrap();
    std::thread::spawn(move || writer.write_all(&sent).and_then(|()| writer.shutdown(std::net::Shutdown::Write)));
    std::thread::spawn(move || std::io::copy(&mut &far, &mut &far));
    let echoed = std::thread::spawn(move || {
        let mut echoed = Vec::new();
        near.read_to_end(&mut echoed).map(|_| echoed)
    });
    let adopt = |socket: UnixStream| socket.set_nonblocking(true).and_then(|()| socket.try_into()).unwrap();
    let closed = std::cell::RefCell::new(Vec::<u8>::new());
    tokio::join!(
        one.forward(adopt(near_inner), tokio::io::empty(), async |text| closed.borrow_mut().extend(text)),
        other.forward(adopt(far_inner), &b"aside"[..], async |_| {}),
    );
    assert_eq!(closed.take(), b"aside");
    assert!(echoed.join().unwrap().unwrap() == expected);
}

/// Answers one call, and vanishes as a killed process does when the sender is dropped.
fn mortal_listener(key: Key) -> (Contact, tokio::sync::oneshot::Sender<()>, std::thread::JoinHandle<()>) {
    let (tell, told) = std::sync::mpsc::channel();
    let (kill, killed) = tokio::sync::oneshot::channel::<()>();
    let thread = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let _line = runtime.block_on(async {
            let (mut listener, contact) = listen(&key, None);
            tell.send(contact).unwrap();
            let mut connection = listener.accept().await.connection;
            connection.send(&"welcome").await.unwrap();
            let _ = killed.await;
            connection
        });
    });
    (told.recv().unwrap(), kill, thread)
}

#[tokio::test]
async fn a_connection_carries_bytes_and_their_end() {
    let (mut listener, contact) = listen(&Key::generate(), None);
    let (connection, call) = call(&mut listener, &contact).await;
    assert_carries_both_ways(connection, call.connection).await;
}

#[tokio::test]
async fn tcp_serves_where_udp_gets_no_answer() {
    let (mut listener, mut contact) = listen(&Key::generate(), None);
    // In front of the listener stands a port that forwards TCP and swallows UDP.
    let (_swallow, front) = std::iter::repeat_with(|| UdpSocket::bind("127.0.0.1:0").unwrap())
        .find_map(|udp| std::net::TcpListener::bind(udp.local_addr().unwrap()).ok().map(|tcp| (udp, tcp)))
        .unwrap();
    let behind = std::mem::replace(&mut contact.port, front.local_addr().unwrap().port());
    front.set_nonblocking(true).unwrap();
    tokio::spawn(async move {
        let (mut outer, _) = tokio::net::TcpListener::from_std(front)?.accept().await?;
        let mut inner = tokio::net::TcpStream::connect(("127.0.0.1", behind)).await?;
        tokio::io::copy_bidirectional(&mut outer, &mut inner).await
    });
    let (connection, call) = call(&mut listener, &contact).await;
    assert_eq!(connection.protocol(), "TLS over TCP");
    assert_carries_both_ways(connection, call.connection).await;
}

#[tokio::test]
async fn a_later_address_serves_when_the_first_does_not() {
    let (mut listener, mut contact) = listen(&Key::generate(), None);
    contact.names.insert(0, "127.0.0.2".into());
    let (connection, _) = call(&mut listener, &contact).await;
    assert_eq!(connection.peer().ip(), Ipv4Addr::LOCALHOST);
}

#[tokio::test]
async fn a_listener_with_another_key_is_not_talked_to() {
    let (mut listener, contact) = listen(&Key::generate(), None);
    let contact = Contact { key: Key::generate().public(), ..contact };
    let dialer = Dialer::new(Key::generate()).unwrap();
    tokio::select! {
        dialled = dialer.dial(&contact, TIMEOUT) => assert_eq!(dialled.err(), Some(DialError::WrongKey)),
        _ = listener.accept() => panic!("the call went through"),
    }
}

#[tokio::test]
async fn a_closed_port_is_not_waited_for() {
    let (_listener, mut contact) = listen(&Key::generate(), None);
    contact.names = vec!["127.0.0.2".into()];
    let dialled = Dialer::new(Key::generate()).unwrap().dial(&contact, TIMEOUT).await;
    assert_eq!(dialled.err(), Some(DialError::Refused));
}

#[tokio::test]
async fn noise_and_idle_strangers_keep_no_one_out() {
    let (mut listener, contact) = listen(&Key::generate(), None);
    let (before, call_before) = call(&mut listener, &contact).await;
    let address = ("127.0.0.1", contact.port);
    let mut random = fastrand::Rng::with_seed(1);
    let noise = UdpSocket::bind("127.0.0.1:0").unwrap();
    for round in 0..300 {
        let mut datagram = vec![0; random.usize(5..1400)];
        random.fill(&mut datagram);
        if round % 2 == 0 {
            datagram[..5].copy_from_slice(b"\xc0\0\0\0\x01");
        }
        noise.send_to(&datagram, address).unwrap();
    }
    let _idle: Vec<_> = (0..300).map(|_| TcpStream::connect(address).unwrap()).collect();
    TcpStream::connect(address).unwrap().write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    call(&mut listener, &contact).await;
    assert_carries_both_ways(before, call_before.connection).await;
}

#[tokio::test]
async fn a_killed_peer_is_noticed_even_when_it_comes_back() {
    for comes_back in [false, true] {
        let key = Key::generate();
        let (contact, kill, thread) = mortal_listener(key.clone());
        let mut connection = Dialer::new(Key::generate()).unwrap().dial(&contact, TIMEOUT).await.unwrap();
        connection.send(&"hello").await.unwrap();
        assert_eq!(connection.receive::<String>().await.unwrap(), "welcome");
        drop(kill);
        thread.join().unwrap();
        let _successor = comes_back.then(|| listen(&key, Some(contact.port)));
        assert!(tokio::time::timeout(TIMEOUT, connection.receive::<String>()).await.unwrap().is_err());
    }
}

#[tokio::test]
async fn the_lowest_free_port_of_a_range_is_taken() {
    let key = Key::generate();
    let (_first, contact) = listen(&key, None);
    let within = |high| Listener::<String>::bind(&key, Some(Ipv4Addr::LOCALHOST.into()), Some((contact.port, high)));
    assert_eq!(within(contact.port).err().map(|error| error.kind()), Some(std::io::ErrorKind::AddrInUse));
    assert!((contact.port + 1..=contact.port + 50).contains(&within(contact.port + 50).unwrap().port()));
}
