//! The server: one table, and a thread for each connection.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rankrun_pmi::Names;

use super::{TIMEOUT, wire};
use crate::terminal;

const MAX_CONNECTIONS: usize = 256;

/// With `verbose`, says what it is asked and what it answers.
pub fn serve(listener: &TcpListener, verbose: bool) -> ! {
    let names = Arc::new(Mutex::new(Names::default()));
    loop {
        // Each connection holds a reference. Those past the limit wait in the kernel's queue.
        if Arc::strong_count(&names) <= MAX_CONNECTIONS
            && let Ok((stream, peer)) = listener.accept()
        {
            let names = names.clone();
            // If no thread can be started, the connection closes, which tells the client.
            let _ = std::thread::Builder::new().spawn(move || {
                let account = answer(stream, &names).unwrap_or_else(|error| error.to_string());
                if verbose {
                    terminal::note(format!("{peer}: {account}"));
                }
            });
        } else {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Returns an account of the exchange.
fn answer(mut stream: TcpStream, names: &Mutex<Names>) -> io::Result<String> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let request = wire::read_request(&mut stream)?;
    let reply = names.lock().unwrap_or_else(PoisonError::into_inner).handle(request.clone());
    stream.write_all(&wire::encode_reply(&request, &reply))?;
    Ok(format!("{request:?}: {reply:?}"))
}
