//! Makes a line into a link for a synchronous loop.

use super::Line;
use crate::transport::connector::socket_pair;
use crate::transport::{Event, Reporter, Stream, explain};

/// Reports that `id` has arrived, and carries its link for as long as that lives.
pub async fn deliver(line: Line, id: u32, reporter: &Reporter) {
    tracing::debug!(id, peer = %line.peer(), "linked over {}", line.protocol());
    match socket_pair() {
        Ok((endpoint, socket)) => {
            reporter.report(Event::Arrived { id, stream: Stream::Descriptors(endpoint) }).await;
            let on_text = async |text: &[u8]| reporter.report(Event::Text { id, bytes: text.to_vec() }).await;
            line.carry(socket, tokio::io::empty(), on_text).await;
        }
        Err(error) => reporter.report(Event::Failed { id, error: explain::resources(&error) }).await,
    }
}
