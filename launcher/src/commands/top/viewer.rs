//! The conversation with the launcher: one question at a time, and the scene that its answers add up to.

use std::time::{Duration, Instant};

use rankrun_protocol::top::View;

use crate::control::{Client, ControlError, Reply, Request};
use crate::render::top::Scene;

/// From one question to the next. It is shorter until the first samples are in.
const INTERVAL: Duration = Duration::from_secs(1);
const FIRST_INTERVAL: Duration = Duration::from_millis(300);

pub struct Viewer {
    pub client: Client,
    pub scene: Scene,
    /// When the last question was sent.
    pub asked: Instant,
    connected: Instant,
}

impl Viewer {
    pub fn new(client: Client) -> Self {
        let scene = Scene { command: client.summary.command.clone(), ..Scene::default() };
        Self { client, scene, asked: Instant::now(), connected: Instant::now() }
    }

    pub fn ask(&mut self, view: View) -> Result<(), ControlError> {
        self.asked = Instant::now();
        self.client.send(&Request::Top { view, known_worlds: self.scene.layout.worlds.len() })
    }

    pub fn handle_reply(&mut self, reply: Option<Reply>) -> Result<(), ControlError> {
        let Reply::Top { mut overview, silent, layout } = reply.ok_or(ControlError::Ended)? else {
            return Err(ControlError::Garbled);
        };
        overview.shorten_paths();
        if let Some(layout) = layout {
            self.scene.layout = layout;
        }
        self.scene.age = Duration::from_secs(self.client.summary.seconds + self.connected.elapsed().as_secs());
        (self.scene.overview, self.scene.silent) = (*overview, silent);
        Ok(())
    }

    pub fn next_question(&self) -> Instant {
        let has_just_begun = self.scene.overview.sampled() == 0 && self.connected.elapsed() < 2 * INTERVAL;
        self.asked + if has_just_begun { FIRST_INTERVAL } else { INTERVAL }
    }
}
