//! Holds the guest still, so that its files can be copied as they were at one moment.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::processes::{self, Tags};
use crate::wire;

/// How long a write that has begun gets to finish.
const SETTLING: Duration = Duration::from_millis(200);
const NAMES: usize = 16;

#[derive(Default)]
pub(super) struct Freezer {
    /// The guest stays frozen while the owner holds the other end of any of these.
    holds: Vec<OwnedFd>,
    /// Those that we stopped. What the guest had stopped itself stays so.
    stopped: Vec<Pid>,
}

impl Freezer {
    pub(super) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.holds.iter().map(AsFd::as_fd)
    }

    /// Answers with the names of what runs outside the jobs of `interpreters`.
    pub(super) fn freeze(&mut self, tags: Tags, interpreters: &[u32], hold: OwnedFd) {
        let mut names = BTreeSet::new();
        let stopped = processes::signal_all(Signal::STOP, |pid| {
            let Some(job) = tags.job_of(pid).filter(|&job| job > 0) else { return false };
            let Some(status) = processes::status(pid).filter(|status| !status.is_dead()) else {
                return false;
            };
            let runs = !status.is_still();
            if names.len() < NAMES && !interpreters.contains(&job) {
                names.insert(status.name);
            }
            runs
        });
        processes::wait_until(&stopped, SETTLING, processes::Status::is_still);
        self.stopped.extend(stopped);
        wire::send(&hold, &names, &[]).ok();
        self.holds.push(hold);
    }

    /// Drops the holds that are `closed`, in the order of [`Self::sockets`].
    pub(super) fn let_go(&mut self, closed: &[bool], tags: Tags) {
        let mut closed = closed.iter();
        self.holds.retain(|_| closed.next() != Some(&true));
        if self.holds.is_empty() {
            // Children first, so that a shell never finds its job stopped.
            self.stopped.sort_by_key(|pid| std::cmp::Reverse(pid.as_raw_nonzero()));
            for pid in self.stopped.drain(..).filter(|&pid| tags.job_of(pid).is_some()) {
                kill_process(pid, Signal::CONT).ok();
            }
        }
    }
}
