//! `RANKRUN_LOG`: tracing records, queued for the loop to send to the console.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};

use tracing_subscriber::filter::{ParseError, Targets};
use tracing_subscriber::fmt::time::Uptime;
use tracing_subscriber::layer::SubscriberExt;

/// Past this many waiting records, new ones are counted and dropped: logging must not block a loop.
const QUEUE: usize = 16_384;

pub struct Records {
    queue: Receiver<String>,
    dropped: Arc<AtomicUsize>,
}

#[derive(Clone)]
struct Writer {
    queue: SyncSender<String>,
    dropped: Arc<AtomicUsize>,
    waker: Arc<mio::Waker>,
}

/// Starts to record what `filter` selects, such as `debug` or `info,rankrun_link=trace`.
pub fn start(filter: &str, waker: Arc<mio::Waker>) -> Result<Records, ParseError> {
    let (sender, queue) = mpsc::sync_channel(QUEUE);
    let dropped = Arc::new(AtomicUsize::new(0));
    let writer = Writer { queue: sender, dropped: dropped.clone(), waker };
    let format = tracing_subscriber::fmt::layer().with_timer(Uptime::default()).with_writer(move || writer.clone());
    let subscriber = tracing_subscriber::registry().with(filter.parse::<Targets>()?).with(format);
    // A process runs one job, so no subscriber has been set before.
    let _ = tracing::subscriber::set_global_default(subscriber);
    Ok(Records { queue, dropped })
}

impl Records {
    pub fn take(&self) -> impl Iterator<Item = String> + '_ {
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        self.queue.try_iter().chain((dropped > 0).then(|| format!("{dropped} records were dropped")))
    }
}

impl io::Write for Writer {
    /// The formatter writes each record whole.
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        let kept = &record[..record.len().min(8192)];
        if self.queue.try_send(String::from_utf8_lossy(kept).trim().to_owned()).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
        self.waker.wake()?;
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
