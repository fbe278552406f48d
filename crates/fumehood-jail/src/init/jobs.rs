//! The jobs that the owner still holds a socket for.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::{Pid, Signal, getpid, kill_process};

use super::exec::Forker;
use super::processes;
use crate::protocol::{Event, Order, Spawn, Started};
use crate::{sys, wire};

/// How many names [`Event::Cleared`] carries at most.
const NAMES: usize = 16;

pub(super) struct Jobs {
    forker: Forker,
    serial: u32,
    live: Vec<Job>,
}

struct Job {
    socket: OwnedFd,
    tag: u64,
    /// Our own child, until it is reaped. So its id cannot have been reused.
    leader: Option<Pid>,
    ordered_to_end: bool,
    mark: Option<i32>,
}

impl Jobs {
    pub(super) fn new(forker: Forker) -> Self {
        Self { forker, serial: 0, live: Vec::new() }
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.live.iter().map(|job| job.socket.as_fd())
    }

    pub(super) fn start(&mut self, spawn: &Spawn, socket: OwnedFd) {
        self.serial = self.serial.wrapping_add(1);
        let tag = processes::tag(self.serial);
        match self.forker.fork(spawn, tag) {
            Ok((pid, ends)) => {
                let ends: Vec<_> = ends.iter().map(AsFd::as_fd).collect();
                // If the owner has given up, the closed socket ends the job on the next turn.
                wire::send(&socket, &Started::Ok(()), &ends).ok();
                self.live.push(Job { socket, tag, leader: Some(pid), ordered_to_end: false, mark: None });
            }
            Err(failure) => {
                wire::send(&socket, &Started::Err(failure), &[]).ok();
            }
        }
    }

    /// Collects every child that has ended, orphans too, and reports the leaders among them.
    pub(super) fn reap(&mut self) {
        // A guest that makes orphans as fast as we collect them must not keep us here.
        let mut reaped = 0;
        for child in std::iter::from_fn(sys::reap).take(256) {
            reaped += 1;
            if let Some(job) = self.live.iter_mut().find(|job| job.leader == Some(child.pid)) {
                job.exited(child.status, child.peak_memory);
            }
        }
        if reaped == 256 {
            kill_process(getpid(), Signal::CHILD).ok();
        }
    }

    /// Takes an order from each job whose socket is `ready`, in the order of [`Self::sockets`].
    pub(super) fn take_orders(&mut self, ready: &[bool]) {
        let mut ready = ready.iter();
        self.live.retain_mut(|job| {
            if ready.next() != Some(&true) {
                return true;
            }
            let order = wire::receive(&job.socket).map(|(order, _)| order);
            let open = order.is_ok();
            job.obey(order.unwrap_or(Order::Expire));
            open
        });
    }
}

impl Job {
    fn obey(&mut self, order: Order) {
        let pid = |raw: i32| Pid::from_raw(raw.max(0));
        match order {
            Order::Signal { signal, group } => {
                // Just after the fork, the leader has no group of its own yet.
                self.leader
                    .map(|pid| sys::signal(pid, signal, group).or_else(|_| sys::signal(pid, signal, false)));
            }
            Order::Expire if self.leader.is_none() => {}
            Order::Kill | Order::Expire => drop(self.clear(None)),
            Order::Mark => self.mark = processes::newest(),
            Order::Prune { spare } => self.prune(spare.and_then(pid)),
            Order::Clear { spare } => {
                let names = self.clear(spare.and_then(pid));
                self.report(&Event::Cleared(names));
            }
            Order::Promote(heir) => self.promote(pid(heir)),
        }
    }

    fn report(&self, event: &Event) {
        wire::send(&self.socket, event, &[]).ok();
    }

    fn exited(&mut self, status: i32, peak_memory: u64) {
        self.leader = None;
        self.report(&Event::Exited { status, ordered: self.ordered_to_end, peak_memory });
    }

    /// Ends all but `spare`, and returns the names of some that were running, the leader aside.
    fn clear(&mut self, spare: Option<Pid>) -> Vec<String> {
        // By id as well, since a leader that was only just forked has no tag yet.
        if let Some(leader) = self.leader {
            self.ordered_to_end = true;
            kill_process(leader, Signal::KILL).ok();
        }
        let mut names = std::collections::BTreeMap::new();
        processes::end(|pid| {
            let doomed = Some(pid) != spare && processes::has_tag(pid, self.tag);
            if doomed && Some(pid) != self.leader && names.len() < NAMES {
                let running = processes::status(pid).filter(|status| !status.zombie);
                names.extend(running.map(|status| (pid.as_raw_nonzero(), status.name)));
            }
            doomed
        });
        names.into_values().collect()
    }

    fn prune(&self, spare: Option<Pid>) {
        let (Some(mark), Some(leader)) = (self.mark, self.leader) else { return };
        let is_new = |pid: Pid| {
            let pid = pid.as_raw_nonzero().get();
            match processes::newest() {
                Some(newest) if newest < mark => pid > mark || pid <= newest,
                Some(newest) => pid > mark && pid <= newest,
                None => false,
            }
        };
        // A new worker of a server that was started earlier belongs to that server.
        let is_leaders = |pid| {
            let own = getpid();
            processes::ancestors(pid).take_while(|&above| above != leader && above != own).all(is_new)
        };
        processes::end(|pid| {
            pid != leader
                && Some(pid) != spare
                && processes::has_tag(pid, self.tag)
                && is_new(pid)
                && is_leaders(pid)
        });
    }

    /// The id comes from the guest, so it must prove to be this job's and our own child.
    fn promote(&mut self, heir: Option<Pid>) {
        let is_ours = |&pid: &Pid| {
            processes::has_tag(pid, self.tag)
                && processes::status(pid).is_some_and(|it| it.parent == Some(getpid()))
        };
        self.ordered_to_end = false;
        match heir.filter(is_ours) {
            Some(heir) => {
                self.leader = Some(heir);
                kill_process(heir, Signal::USR1).ok();
            }
            None => self.exited(libc::SIGKILL, 0),
        }
    }
}
