//! Connecting to one host, for a caller that has nothing else to do meanwhile.

use rankrun_protocol::Problem;
use rankrun_protocol::transport::{Host, TransportConfig};

use crate::connector::Connector;
use crate::transport::{self, Endpoint, Event, Target, explain};

pub struct Dialed {
    pub endpoint: Endpoint,
    /// Carries the link. Close the endpoint before finishing this.
    pub connector: Connector,
    /// What the login printed.
    pub text: Vec<u8>,
}

/// Starts this binary on `host` in `role`, and blocks until it is linked or has failed.
pub fn dial(config: &TransportConfig, host: &Host, role: &'static str) -> Result<Dialed, Problem> {
    let mut connector = Connector::new().map_err(|error| explain::resources(&error))?;
    let config = config.clone();
    connector.connect_with(move || transport::open(&config, Some(role)), vec![Target { id: 0, host: host.clone() }]);
    let mut text = Vec::new();
    loop {
        match connector.wait_for_next() {
            Some(Event::Arrived { stream, .. }) => return Ok(Dialed { endpoint: stream, connector, text }),
            Some(Event::Failed { error, .. }) => return Err(error),
            Some(Event::Text { bytes, .. }) => text.extend(bytes),
            None => return Err(Problem::new("the transport ended without a result", explain::RUN_WITH_LOG)),
        }
    }
}
