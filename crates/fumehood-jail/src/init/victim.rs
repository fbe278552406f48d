//! Makes each command the out-of-memory killer's first choice, so that init never is.
//!
//! A child of init cannot ask for that itself: until it executes a program, its files in `/proc` are root's.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::process::Pid;

use crate::sys;

const HIGHEST: &[u8] = b"1000";

/// Has this process stop for init once it has executed its program.
pub(super) fn ask() {
    // This fails under a debugger, or where the host forbids tracing. The killer then goes by size alone.
    sys::stop_at_exec().ok();
}

/// Takes a child that has stopped for us, and lets it go on with the highest score.
pub(super) fn send_off(pid: Pid, signal: i32) {
    std::fs::write(format!("/proc/{}/oom_score_adj", pid.as_raw_nonzero()), HIGHEST).ok();
    sys::release(pid, if signal == libc::SIGTRAP { 0 } else { signal }).ok();
}

/// Init's own score, which it must open before it becomes the guest's user.
pub(super) struct OwnScore(File);

impl OwnScore {
    pub(super) fn open() -> io::Result<Self> {
        File::options().read(true).write(true).open("/proc/self/oom_score_adj").map(Self)
    }

    /// Has a child inherit the highest score, which spares it the stop. Init has that score too for the
    /// moment, so this is only for the time before any guest exists.
    pub(super) fn bequeath<T>(self, fork: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let mut before = [0; 16];
        let length = self.0.read_at(&mut before, 0)?;
        self.0.write_all_at(HIGHEST, 0)?;
        let forked = fork();
        self.0.write_all_at(&before[..length], 0).and(forked)
    }
}
