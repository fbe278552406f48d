//! The launcher: one small process for each owner, which clones every init and cleans up after an
//! owner that dies.

mod client;
mod identity;

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{Shutdown, shutdown};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, getppid, pidfd_open, pidfd_send_signal, waitpid,
};

pub use self::client::Launcher;
use self::identity::Identity;
use crate::cgroup::{Cgroups, Hierarchy};
use crate::failure::{Context, Result, Stage};
use crate::init::{self, Briefing};
use crate::plan::{Node, Plan};
use crate::protocol::{Launch, Launched};
use crate::sys::{self, Solo};
use crate::{ledger, wire};

/// The whole life of the launcher. Its socket to the owner is standard input.
pub(crate) fn main(owner: &OsStr) -> i32 {
    sys::reset_signals();
    sys::ignore_broken_pipes();
    match Server::new(owner) {
        Ok(mut server) => {
            server.serve();
            server.clean_up();
            0
        }
        Err(failure) => {
            // The owner learns of it when it asks for a sandbox.
            while let Ok((Launch { .. }, fds)) = wire::receive(io::stdin()) {
                fds.first().map(|control| wire::send(control, &Launched::Err(failure.clone()), &[]));
            }
            125
        }
    }
}

/// A sandbox that the owner may not have cleaned up yet.
struct Ward {
    record: PathBuf,
    /// Init's pidfd, while it lives.
    init: Option<OwnedFd>,
    confined: bool,
}

struct Server {
    solo: Solo,
    owner: Pid,
    owner_fd: OwnedFd,
    identity: Identity,
    hierarchy: Hierarchy,
    asked_systemd: bool,
    wards: Vec<Ward>,
}

impl Server {
    fn new(owner: &OsStr) -> Result<Self> {
        let solo = Solo::prove().step("start the launcher")?;
        solo.close_others(&[]).step("close inherited descriptors (Linux 5.14 or later is needed)")?;
        // Out of the owner's session, so that its terminal's Ctrl-C and hang-up do not reach us.
        rustix::process::setsid().step("start a session")?;
        rustix::process::chdir("/").step("leave the working directory")?;
        rustix::thread::set_name(c"fumehood").step("name the launcher")?;
        let owner = owner.to_str().and_then(|pid| Pid::from_raw(pid.parse::<i32>().ok()?.max(0)));
        let owner = owner.ok_or(io::ErrorKind::InvalidInput).step("find the owner")?;
        let owner_fd = pidfd_open(owner, PidfdFlags::empty()).step("watch the owner")?;
        // While the owner is still our parent, its id cannot have gone to another process.
        (getppid() == Some(owner)).then_some(()).ok_or(io::ErrorKind::NotFound).step("watch the owner")?;
        let (identity, hierarchy) = (Identity::discover(), Hierarchy::discover(owner));
        Ok(Self { solo, owner, owner_fd, identity, hierarchy, asked_systemd: false, wards: Vec::new() })
    }

    /// Serves until the owner is gone.
    fn serve(&mut self) {
        let socket = rustix::stdio::stdin();
        loop {
            let inits = self.wards.iter().filter_map(|ward| ward.init.as_ref().map(AsFd::as_fd));
            let watched = [self.owner_fd.as_fd(), socket].into_iter().chain(inits);
            let mut fds: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            if retry_on_intr(|| poll(&mut fds, None)).is_err() {
                return;
            }
            let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
            let [false, requested, ended @ ..] = &ready[..] else { return };
            let living = self.wards.iter_mut().filter(|ward| ward.init.is_some());
            living.zip(ended).filter(|(_, ended)| **ended).for_each(|(ward, _)| ward.init = None);
            while sys::reap().is_some() {}
            if *requested {
                match wire::receive(socket) {
                    Ok((launch, fds)) => {
                        fds.into_iter().take(1).for_each(|control| self.launch(&launch, control))
                    }
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return,
                    // The owner sees the control socket close.
                    Err(_) => {}
                }
                self.wards.retain(|ward| ward.init.is_some() || ward.record.exists());
            }
        }
    }

    fn launch(&mut self, launch: &Launch, control: OwnedFd) {
        let started = match &launch.plan {
            Some(plan) => self.start_confined(plan, &launch.record, &control),
            None => self.start_unconfined(&control),
        };
        let init = started.inspect_err(|failure| {
            wire::send(&control, &Launched::Err(failure.clone()), &[]).ok();
            shutdown(&control, Shutdown::Both).ok();
        });
        self.wards.push(Ward {
            record: launch.record.clone(),
            init: init.ok(),
            confined: launch.plan.is_some(),
        });
    }

    /// Clones an init that builds `plan` once it is briefed, and returns its pid and the briefing socket.
    fn clone_init(
        &self,
        plan: Option<&Plan>,
        control: &OwnedFd,
        cgroups: &Cgroups,
    ) -> Result<(Pid, OwnedFd)> {
        let (ours, theirs) = wire::pair().step("make a socket")?;
        let namespaces = plan.map_or(0, |_| libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNS);
        let (solo, owner, birthplace) = (self.solo, self.owner_fd.as_fd(), cgroups.birthplace()?);
        let child = || match solo.close_others(&[control.as_raw_fd(), owner.as_raw_fd(), theirs.as_raw_fd()])
        {
            Ok(()) => init::main(solo, plan, control.as_fd(), owner, theirs),
            Err(_) => 125,
        };
        let pid = solo.clone_into(namespaces, birthplace.as_ref().map(AsFd::as_fd), child);
        let stage = if plan.is_some() { Stage::Namespaces } else { Stage::Other };
        Ok((pid.at(stage, "start the sandbox's first process")?, ours))
    }

    fn start_unconfined(&self, control: &OwnedFd) -> Result<OwnedFd> {
        let (pid, socket) = self.clone_init(None, control, &Cgroups::default())?;
        announce(pid, control, &socket, Briefing::default(), &[])
    }

    fn start_confined(&mut self, plan: &Plan, record: &Path, control: &OwnedFd) -> Result<OwnedFd> {
        if plan.limits.ask_systemd && !std::mem::replace(&mut self.asked_systemd, true) {
            self.hierarchy.improve_through_systemd(self.owner);
        }
        let make_cgroups = |hierarchy| Cgroups::create(hierarchy, record, &plan.limits);
        let early = self.hierarchy.unified.then(|| make_cgroups(&self.hierarchy)).transpose()?;
        let (pid, socket) = self.clone_init(Some(plan), control, &early.clone().unwrap_or_default())?;
        // Init makes its network namespace meanwhile, which is the slowest step of all.
        let prepare = || {
            self.identity.map(pid)?;
            let cgroups = early.map_or_else(|| make_cgroups(&self.hierarchy), Ok)?;
            let doors = cgroups.doors()?;
            let mut trees = Vec::new();
            for (index, entry) in plan.root.iter().enumerate() {
                if let Node::Host { source, access } = &entry.node {
                    trees.extend(
                        self.identity.open_as_owner(self.solo, source, *access)?.map(|tree| (index, tree)),
                    );
                }
            }
            let briefing = Briefing { cgroups, user: self.identity.user(), trees: trees.len() };
            let pidfd = announce(pid, control, &socket, briefing, &doors)?;
            for (index, tree) in trees {
                // If init has failed already, it has told the owner why.
                wire::send(&socket, &index, &[tree.as_fd()]).ok();
            }
            Ok(pidfd)
        };
        prepare().inspect_err(|_| {
            rustix::process::kill_process(pid, Signal::KILL).ok();
            waitpid(Some(pid), WaitOptions::empty()).ok();
        })
    }

    /// Ends every sandbox and removes what it left.
    fn clean_up(self) {
        // An unconfined init must end its processes itself, and does when it sees the owner go.
        for init in self.wards.iter().filter(|ward| ward.confined).filter_map(|ward| ward.init.as_ref()) {
            pidfd_send_signal(init, Signal::KILL).ok();
        }
        while rustix::process::wait(WaitOptions::empty()).is_ok() {}
        for ward in self.wards {
            // What cannot be removed now stays on record for the next sweep.
            ledger::settle(&ward.record).ok();
        }
    }
}

/// Tells the owner of init, and then lets init go on. In that order, so that their answers cannot cross.
fn announce(
    pid: Pid,
    control: &OwnedFd,
    init: &OwnedFd,
    briefing: Briefing,
    doors: &[OwnedFd],
) -> Result<OwnedFd> {
    let pidfd = pidfd_open(pid, PidfdFlags::empty()).step("watch the sandbox's first process")?;
    wire::send(control, &Launched::Ok(briefing.cgroups.clone()), &[pidfd.as_fd()])
        .step("answer the owner")?;
    let doors: Vec<_> = doors.iter().map(AsFd::as_fd).collect();
    wire::send(init, &briefing, &doors).step("brief the sandbox's first process")?;
    Ok(pidfd)
}
