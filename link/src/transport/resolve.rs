//! Name lookups. Tokio's own panics when it cannot start a thread, as under a low `ulimit -u`.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use tokio::sync::{Semaphore, oneshot};

static LOOKUPS: Semaphore = Semaphore::const_new(64);

/// The addresses of `name`, or none if it does not resolve.
pub async fn resolve(name: &str, port: u16) -> Vec<SocketAddr> {
    if let Ok(address) = name.parse::<IpAddr>() {
        return vec![SocketAddr::new(address, port)];
    }
    let look_up = move |name: &str| (name, port).to_socket_addrs().map(Vec::from_iter).unwrap_or_default();
    let _permit = LOOKUPS.acquire().await;
    let (sender, answer) = oneshot::channel();
    let owned = name.to_owned();
    match std::thread::Builder::new().name("resolver".into()).spawn(move || sender.send(look_up(&owned))) {
        Ok(_) => answer.await.unwrap_or_default(),
        // Holding up the other logins for a moment is better than failing this one.
        Err(_) => look_up(name),
    }
}
