//! How long a proxy may stay stopped before its keeper kills it. By then the proxy's parent has given it up.
//!
//! Only the proxy learns the job's link timeout, so it writes the limit to a file that its keeper shares.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use crate::sys::memory_file;

pub struct StopLimit(File);

impl StopLimit {
    /// Call it before the fork.
    pub fn new(limit: Duration) -> io::Result<Self> {
        let this = Self(memory_file::create(c"stop-limit")?);
        this.set(limit);
        Ok(this)
    }

    pub fn set(&self, limit: Duration) {
        // If this fails, the earlier limit stands.
        let _ = self.0.write_at(&limit.as_millis().to_le_bytes(), 0);
    }

    pub fn is_exceeded_by(&self, stopped: Duration) -> bool {
        let mut bytes = [0; 16];
        self.0.read_exact_at(&mut bytes, 0).is_ok() && stopped.as_millis() > u128::from_le_bytes(bytes)
    }
}
