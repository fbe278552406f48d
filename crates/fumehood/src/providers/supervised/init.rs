//! The life of a sandbox's first process. It outlasts its own sandbox while others are nested in it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fumehood_jail::plan::Bounds;
use fumehood_jail::protocol::{Launch, Launched, Ready, Report, Request};
use fumehood_jail::{Cgroups, Plan, wire};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};

use super::remedies::explain;
use super::socket::{self, Socket};
use super::{Lease, with_launcher};
use crate::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(30);
/// A nested start and a snapshot copy files, in a process that the guest can stop.
pub(super) const COPYING: Duration = Duration::from_secs(600);

/// Dropping it ends the process, and with it every sandbox nested in it, so each of those holds it.
pub(super) struct Init {
    pub(super) control: Arc<Socket>,
    pub(super) cgroups: Cgroups,
    pub(super) lease: Lease,
    pidfd: OwnedFd,
    confined: bool,
    has_ended: AtomicBool,
    _parent: Option<Arc<Init>>,
}

fn is_readable(fd: BorrowedFd<'_>) -> io::Result<bool> {
    let patience = Timespec::try_from(PATIENCE).map_err(io::Error::other)?;
    let mut fds = [PollFd::from_borrowed_fd(fd, PollFlags::IN)];
    Ok(rustix::io::retry_on_intr(|| poll(&mut fds, Some(&patience)))? > 0)
}

impl Init {
    /// With a `parent`, it is nested there and gets a copy of those folders, from the root `source` if there is one.
    /// Also gives a first socket.
    pub(super) async fn start(
        lease: Lease,
        (plan, bounds): (Option<Plan>, Option<Bounds>),
        parent: Option<(Arc<Self>, Vec<OsString>)>,
        source: Option<&File>,
    ) -> Result<(Self, Report, Option<OwnedFd>)> {
        let step = "start the sandbox";
        let lost = |error: io::Error| {
            Error::provider(step, format_args!("its first process or the launcher ended: {error}"))
                .with_hint("run `fumehood doctor`")
        };
        let (parent, inherit) = parent.unzip();
        let link = match &parent {
            Some(parent) => Some(parent.link(source).await.map_err(|error| socket::failed(step, &error))?),
            None => None,
        };
        let (confined, launch) =
            (plan.is_some(), Launch { record: lease.record().to_owned(), plan, bounds, inherit });
        let control = with_launcher(move |launcher| launcher.launch(&launch, link.as_ref()))?;
        let control = Arc::new(Socket::new(control).map_err(lost)?);
        let pidfd = |fds: &mut dyn Iterator<Item = OwnedFd>| {
            fds.next().ok_or_else(|| lost(io::ErrorKind::InvalidData.into()))
        };

        let (launched, fds) = control.receive::<Launched>().await.map_err(lost)?;
        let (cgroups, first) = (launched.map_err(explain)?, pidfd(&mut fds.into_iter())?);
        let mut this = Self {
            control,
            cgroups,
            lease,
            pidfd: first,
            confined,
            has_ended: false.into(),
            _parent: parent,
        };
        let ready = tokio::time::timeout(COPYING, this.control.receive::<Ready>()).await;
        let (ready, fds) = ready.map_err(io::Error::from).flatten().map_err(lost)?;
        let (report, mut fds) = (ready.map_err(explain)?, fds.into_iter());
        this.pidfd = pidfd(&mut fds)?;
        Ok((this, report, fds.next()))
    }

    /// A socket on which it helps the launcher to start a nested sandbox.
    async fn link(&self, source: Option<&File>) -> io::Result<OwnedFd> {
        let (ours, theirs) = wire::pair()?;
        self.control
            .send(
                &Request::Nest,
                &Vec::from_iter([theirs.as_fd()].into_iter().chain(source.map(AsFd::as_fd))),
            )
            .await
            .map(|()| ours)
    }

    /// Ends its own sandbox. If that leaves it nothing to stay for, it goes too.
    pub(super) fn destroy(self: Arc<Self>) -> Result<()> {
        let retired = if Arc::strong_count(&self) > 1 && self.confined { self.retire() } else { self.end() };
        // The last of its forks may have ended meanwhile.
        Arc::into_inner(self).map_or(retired, |init| init.end())
    }

    fn retire(&self) -> Result<()> {
        let asked = wire::pair().and_then(|(ours, theirs)| {
            self.control.send_now(&Request::Retire, &[theirs.as_fd()])?;
            drop(theirs);
            Ok(is_readable(ours.as_fd())? && wire::receive::<()>(&ours).is_ok())
        });
        // A sandbox that will not end any other way takes its forks along.
        if matches!(asked, Ok(true)) { self.lease.remove_folders() } else { self.end() }
    }

    fn end(&self) -> Result<()> {
        if self.has_ended.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        // Killing a process namespace's first process ends all the others, and its exit comes after
        // theirs. An unconfined init must end them itself, which it does when its socket is shut.
        if self.confined {
            pidfd_send_signal(&self.pidfd, Signal::KILL).ok();
            // While they die. What one of them adds meanwhile goes in the second pass.
            self.lease.remove_folders().ok();
        }
        self.control.shut_down();
        match is_readable(self.pidfd.as_fd()) {
            Ok(true) => self.lease.settle(),
            Ok(false) => Err(Error::provider("end the sandbox", "a process is stuck in the kernel")
                .with_hint("look for a network file system that does not answer")),
            Err(error) => Err(Error::provider("end the sandbox", error)),
        }
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::warn!("{error}");
        }
    }
}
