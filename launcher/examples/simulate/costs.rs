//! What each step takes on the fake clock. `tests/bench/costs.py` prints the measured ones.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// From the start of a login until the new proxy reads its link. Each takes from once to twice this.
    pub login: Duration,
    /// The part of a login for which the parent can do nothing else.
    pub login_cpu: Duration,
    /// To send one message, and again to receive it.
    pub message: Duration,
    /// To start a rank and later reap it. A proxy starts one at a time.
    pub rank: Duration,
    /// One PMI request with its reply. A proxy serves one at a time.
    pub request: Duration,
    /// One way between two hosts. Each message takes from once to twice this.
    pub latency: Duration,
    /// The bytes that a host sends in a second, over all its links together. It receives no faster.
    pub bandwidth: f64,
    /// Whether the processor time that the state machines really take passes on the fake clock too.
    /// That shows an algorithm that scales badly, but a seed then no longer replays exactly.
    pub real_cpu: bool,
}

impl Default for Costs {
    fn default() -> Self {
        Self {
            login: Duration::from_micros(70_000),
            login_cpu: Duration::from_micros(1_400),
            message: Duration::from_micros(45),
            rank: Duration::from_micros(1_200),
            request: Duration::from_micros(18),
            latency: Duration::from_micros(100),
            bandwidth: 390e6,
            real_cpu: false,
        }
    }
}

impl Costs {
    pub fn transfer(&self, bytes: usize) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.bandwidth)
    }

    /// Runs `work`, and returns what it took on the fake clock.
    pub fn time(&self, work: impl FnOnce()) -> Duration {
        let clock = || if self.real_cpu { processor_time() } else { Duration::ZERO };
        let before = clock();
        work();
        clock() - before
    }
}

/// This thread's, so that a busy machine does not slow the simulated one.
#[allow(unsafe_code)]
fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
