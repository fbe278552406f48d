//! Init: the first process of a sandbox. It builds the sandbox, then starts and ends its commands.
//!
//! As process 1 it cannot be signalled from inside, and it never waits for anything that a guest
//! controls. So a guest can neither hold up a kill nor make a file call hang.

mod confine;
mod exec;
mod files;
mod jobs;
mod processes;
mod root;
mod watch;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use serde::{Deserialize, Serialize};

use self::exec::Forker;
use self::jobs::Jobs;
pub(crate) use self::root::{clone_tree, mount_flags};
use self::watch::Watch;
use crate::failure::{Context, Result};
use crate::protocol::{Ready, Report, Request};
use crate::seccomp::Filter;
use crate::sys::{self, Solo};
use crate::{Cgroups, Plan, wire};

/// Who the guest is on the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum HostUser {
    /// The caller, an ordinary user.
    Caller,
    /// An id that owns nothing.
    Stranger,
    /// The caller, who is root by number but cannot change user, as in some containers.
    RootWithoutRights,
}

/// The launcher's word that init's id maps are written. Carries the control socket. It is followed by one
/// message for each detached mount, with that mount's index in the plan, then by `None`, and last by init's [`Cgroups`]
/// with their `tasks` files.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Briefing {
    /// Without a plan, init only supervises.
    pub(crate) plan: Option<(Plan, HostUser)>,
}

/// The whole life of init.
pub(crate) fn main(solo: Solo, confined: bool, owner: BorrowedFd<'_>, launcher: OwnedFd) -> i32 {
    // Standard input is still the launcher's socket to the owner. Standard output is `/dev/null`.
    let detached = rustix::stdio::dup2_stdin(io::stdout()).step("close the launcher's socket");
    let isolated = detached.and_then(|()| confined.then(|| confine::isolate(solo)).transpose());
    let Ok((briefing, mut fds)) = wire::receive::<Briefing>(&launcher) else { return 125 };
    let Some(control) = fds.pop() else { return 125 };
    if briefing.plan.is_some() != confined {
        return 125;
    }
    match Init::new(solo, briefing, isolated, launcher) {
        Ok((mut init, report)) => {
            if wire::send(
                &control,
                &Ready::Ok(report),
                tcp_socket(false).ok().as_ref().map(AsFd::as_fd).as_slice(),
            )
            .is_ok()
            {
                init.serve(control.as_fd(), owner).ok();
            }
            // The end of a process namespace's first process ends the rest.
            if !confined {
                processes::end_descendants();
            }
            0
        }
        Err(failure) => {
            wire::send(control, &Ready::Err(failure), &[]).ok();
            125
        }
    }
}

/// A socket belongs to the network that it was made in, whoever then binds or connects it.
fn tcp_socket(v6: bool) -> rustix::io::Result<OwnedFd> {
    let family = if v6 { AddressFamily::INET6 } else { AddressFamily::INET };
    socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}

struct Init {
    children: OwnedFd,
    jobs: Jobs,
    watch: Watch,
}

impl Init {
    /// A failure is kept until the launcher's last message, which says that it has answered the owner.
    fn new(
        solo: Solo,
        briefing: Briefing,
        isolated: Result<Option<Filter>>,
        launcher: OwnedFd,
    ) -> Result<(Self, Report)> {
        let move_in = |((plan, user), filter)| confine::move_in(plan, user, filter);
        let housed = isolated.and_then(|filter| briefing.plan.zip(filter).map(move_in).transpose());
        let mut trees = HashMap::new();
        while let (Some(index), tree) = wire::receive::<Option<usize>>(&launcher).step("receive a mount")? {
            trees.extend(tree.into_iter().map(|tree| (index, tree)));
        }
        let housed = housed.and_then(|housed| housed.map(|housed| housed.furnish(trees)).transpose());
        let (cgroups, doors) = wire::receive::<Cgroups>(&launcher).step("hear from the launcher")?;
        let (forker, watch, report) = match housed? {
            Some(housed) => housed.lock(solo, &cgroups, doors)?,
            None => {
                rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
                    .step("adopt orphans")?;
                (Forker::unconfined(solo), Watch::default(), Report::default())
            }
        };
        let children = sys::child_signals().step("watch for exits")?;
        Ok((Self { children, jobs: Jobs::new(forker), watch }, report))
    }

    /// Serves until the owner lets go or dies. A forked child of the owner can keep the socket open, so
    /// its pidfd is watched too.
    fn serve(&mut self, control: BorrowedFd<'_>, owner: BorrowedFd<'_>) -> io::Result<()> {
        loop {
            let watched = [owner, control, self.children.as_fd()].into_iter().chain(self.jobs.sockets());
            let mut fds: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let patience = self.watch.due_in().and_then(|wait| Timespec::try_from(wait).ok());
            retry_on_intr(|| poll(&mut fds, patience.as_ref()))?;
            let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
            let [false, requested, exited, ordered @ ..] = &ready[..] else { return Ok(()) };
            if *exited {
                rustix::io::read(&self.children, &mut [0; 128])?;
                self.jobs.reap();
            }
            self.jobs.take_orders(ordered);
            self.watch.look_if_due();
            if *requested {
                match wire::receive(control) {
                    Ok((request, fds)) => {
                        fds.into_iter().take(1).for_each(|reply| self.answer(&request, reply))
                    }
                    // The owner sees the socket of its request close.
                    Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }

    /// An answer that cannot be sent is one that the owner no longer wants.
    fn answer(&mut self, request: &Request, reply: OwnedFd) {
        match request {
            Request::Spawn(spawn) => {
                self.jobs.start(spawn, reply);
                self.watch.wake();
            }
            Request::File(path, call) => {
                let mut opened = None;
                let answer = files::serve(path, call, &mut opened).map_err(|errno| errno.raw_os_error());
                wire::send(reply, &answer, opened.as_ref().map(AsFd::as_fd).as_slice()).ok();
            }
            Request::Socket { v6 } => {
                let socket = tcp_socket(*v6);
                let answer = socket.as_ref().map(drop).map_err(|errno| errno.raw_os_error());
                wire::send(reply, &answer, socket.as_ref().ok().map(AsFd::as_fd).as_slice()).ok();
            }
            Request::Gauges => {
                wire::send(reply, &self.watch.gauges(), &[]).ok();
            }
        }
    }
}
