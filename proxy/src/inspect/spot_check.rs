//! One sample of one rank's main thread at a time, for `--summary`. While the thread or the reader is slow to answer,
//! further requests are dropped.

use rankrun_pmi::Process;
use rankrun_protocol::Pid;

use super::capture::Capture;
use super::reader::{Reader, Work};
use super::tracer::Tracer;

#[derive(Default)]
pub enum SpotCheck {
    #[default]
    Idle,
    Stopping(Process, Pid),
    Reading,
}

impl SpotCheck {
    pub fn request(&mut self, process: Process, pid: Pid, tracer: &mut Tracer) {
        if matches!(self, Self::Idle) && tracer.glimpse(pid, pid).is_ok() {
            *self = Self::Stopping(process, pid);
        }
    }

    pub fn handle_capture(&mut self, thread: Pid, capture: Option<&Capture>, reader: &mut Reader) {
        if let Self::Stopping(process, pid) = *self
            && pid == thread
        {
            *self = capture.map_or(Self::Idle, |capture| {
                reader.submit(Work::SpotCheck(process, pid, capture.clone()));
                Self::Reading
            });
        }
    }
}
