//! Makes a connection into a link for a synchronous loop.

use super::connection::Connection;
use crate::endpoint::Endpoint;
use crate::transport::explain;
use crate::transport::interface::{Event, Reporter, Stream};

/// Reports that `id` has arrived, and carries its link for as long as that lives.
pub async fn deliver(connection: Connection, id: u32, reporter: &Reporter) {
    tracing::debug!(id, peer = %connection.peer(), "linked over {}", connection.protocol());
    match Endpoint::pair() {
        Ok((endpoint, socket)) => {
            reporter.report(Event::Arrived { id, stream: Stream::Descriptors(endpoint) }).await;
            let on_text = async |text: &[u8]| reporter.report(Event::Text { id, bytes: text.to_vec() }).await;
            connection.forward(socket, tokio::io::empty(), on_text).await;
        }
        Err(error) => reporter.report(Event::Failed { id, error: explain::resources(&error) }).await,
    }
}
