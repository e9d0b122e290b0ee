//! Congestion control that never silences a connection.
//!
//! A peer that is stopped or unplugged acknowledges nothing, so within minutes our window is full.
//! quinn then holds back even keep-alives, and doubles the time between its own probes. A mended
//! cable or a killed peer would go unnoticed for as long again as the silence has lasted.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn::congestion::{Controller, ControllerFactory, CubicConfig};
use quinn_proto::RttEstimator;

/// The interval of keep-alives, and so how soon a killed peer is noticed on a quiet connection.
pub const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// More than is ever in flight.
const WIDE_OPEN: u64 = u32::MAX as u64;

pub struct Persistent;

/// The usual rule, except that one batch of datagrams may always follow a pause.
struct Window {
    usual: Box<dyn Controller>,
    last_sent: Instant,
}

impl ControllerFactory for Persistent {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(Window { usual: Arc::new(CubicConfig::default()).build(now, mtu), last_sent: now })
    }
}

impl Controller for Window {
    fn window(&self) -> u64 {
        if self.last_sent.elapsed() > PROBE_INTERVAL / 2 { WIDE_OPEN } else { self.usual.window() }
    }

    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.last_sent = now;
        self.usual.on_sent(now, bytes, last_packet);
    }

    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        self.usual.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, largest_acked: Option<u64>) {
        self.usual.on_end_acks(now, in_flight, app_limited, largest_acked);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost_bytes: u64) {
        self.usual.on_congestion_event(now, sent, is_persistent, lost_bytes);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.usual.on_mtu_update(mtu);
    }

    fn initial_window(&self) -> u64 {
        self.usual.initial_window()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { usual: self.usual.clone_box(), last_sent: self.last_sent })
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_opens_after_a_pause_until_something_is_sent() {
        let then = Instant::now() - PROBE_INTERVAL;
        let mut window = Arc::new(Persistent).build(then, 1200);
        window.on_sent(then, window.initial_window(), 10);
        assert_eq!(window.window(), WIDE_OPEN);
        // This time lies far ahead, so that a slow test run does not count as a pause.
        window.on_sent(Instant::now() + 1000 * PROBE_INTERVAL, 1200, 11);
        assert_eq!(window.window(), window.initial_window());
    }
}
