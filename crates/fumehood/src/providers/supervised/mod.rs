//! The backend of the providers that run on this machine: a client of `fumehood-jail`'s init.

mod files;
mod lease;
mod process;
mod socket;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use async_trait::async_trait;
use fumehood_jail::protocol::{self, Gauges, Launch, Launched, Ready, Report, Request, Streams};
use fumehood_jail::{Cgroups, Failure, Launcher, Plan, Stage, wire};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

pub(super) use self::lease::Lease;
use self::socket::Socket;
use crate::backend::{Backend, Files, Pressure, Process, Spec};
use crate::runtime::lock;
use crate::{Error, Result};

static LAUNCHER: Mutex<Option<Launcher>> = Mutex::new(None);

/// Calls `then` with this process's launcher, started if need be. Starting does not wait for it.
pub(super) fn with_launcher<T>(then: impl FnOnce(&Launcher) -> io::Result<T>) -> Result<T> {
    let mut slot = lock(&LAUNCHER);
    let running = slot.take().filter(Launcher::is_alive);
    let used = running.map_or_else(Launcher::start, Ok).and_then(|launcher| then(slot.insert(launcher)));
    used.map_err(|error| Error::provider("start the sandbox launcher", error))
}

/// Starts the launcher by forking, which is a millisecond quicker. It is for the first line of the
/// `fumehood` binary's `main`, and is no part of the public interface.
#[doc(hidden)]
pub fn fork_launcher() {
    // If this fails, the usual way is tried when a sandbox needs it, and reports what is wrong.
    *lock(&LAUNCHER) = Launcher::fork().ok();
}

pub(super) struct Supervised {
    control: Socket,
    /// Init's pidfd.
    init: OwnedFd,
    confined: bool,
    has_run: AtomicBool,
    ended: OnceLock<Result<()>>,
    first_socket: Mutex<Option<OwnedFd>>,
    cgroups: Cgroups,
    lease: Lease,
}

impl Supervised {
    pub(super) async fn start(lease: Lease, plan: Option<Plan>) -> Result<(Self, Report)> {
        let lost = |error: io::Error| {
            Error::provider(
                "start the sandbox",
                format_args!("its first process or the launcher ended: {error}"),
            )
            .with_hint("run `fumehood doctor`")
        };
        let launch = Launch { record: lease.record().to_owned(), plan };
        let control = Socket::new(with_launcher(|launcher| launcher.launch(&launch))?).map_err(lost)?;
        let (launched, mut fds) = control.receive::<Launched>().await.map_err(lost)?;
        let cgroups = launched.map_err(super::native::explain)?;
        let init = fds.pop().ok_or_else(|| lost(io::ErrorKind::InvalidData.into()))?;
        let this = Self {
            control,
            init,
            confined: launch.plan.is_some(),
            has_run: false.into(),
            ended: OnceLock::new(),
            first_socket: Mutex::default(),
            cgroups,
            lease,
        };
        let (ready, mut fds) = this.control.receive::<Ready>().await.map_err(lost)?;
        *lock(&this.first_socket) = fds.pop();
        Ok((this, ready.map_err(super::native::explain)?))
    }

    pub(super) fn cgroups(&self) -> &Cgroups {
        &self.cgroups
    }

    /// Sends a request, and returns the answer, its descriptors and the socket that it came on.
    async fn ask<T: DeserializeOwned>(
        &self,
        step: &str,
        request: &Request,
    ) -> Result<(T, Vec<OwnedFd>, Socket)> {
        let exchange = async {
            let (ours, theirs) = wire::pair()?;
            let reply = Socket::new(ours)?;
            self.control.send(request, &[theirs.as_fd()]).await?;
            drop(theirs);
            let (answer, fds) = reply.receive().await?;
            Ok((answer, fds, reply))
        };
        exchange.await.map_err(|error| socket::failed(step, &error))
    }

    async fn tcp_socket(&self, step: &str, v6: bool) -> Result<TcpSocket> {
        let first = lock(&self.first_socket).take_if(|_| !v6);
        let socket = match first {
            Some(socket) => Some(socket),
            None => self.ask::<Result<(), i32>>(step, &Request::Socket { v6 }).await?.1.pop(),
        };
        Ok(TcpSocket::from_std_stream(
            socket.ok_or_else(|| Error::provider(step, "no socket can be made there"))?.into(),
        ))
    }

    fn wait_for_init(&self) -> io::Result<bool> {
        let patience = Timespec { tv_sec: 30, tv_nsec: 0 };
        let mut fds = [PollFd::new(&self.init, PollFlags::IN)];
        Ok(rustix::io::retry_on_intr(|| poll(&mut fds, Some(&patience)))? > 0)
    }
}

#[async_trait]
impl Backend for Supervised {
    async fn spawn(&self, spec: Spec) -> Result<Option<Process>> {
        let streams = match spec.terminal {
            Some((rows, columns)) => Streams::Terminal { rows, columns },
            None => Streams::Pipes { stdin: spec.stdin, stderr: !spec.merge_stderr },
        };
        let Spec { program, args, env, cwd, channel, .. } = spec;
        let spawn = protocol::Spawn { program, args, env: env.into_iter().collect(), cwd, streams, channel };
        let step = "start a command";
        self.has_run.store(true, Ordering::Relaxed);
        let (started, fds, job) = self.ask::<protocol::Started>(step, &Request::Spawn(spawn)).await?;
        match started {
            Ok(()) => process::assemble(job, fds, streams, channel)
                .map(Some)
                .map_err(|error| Error::provider(step, error)),
            Err(Failure { stage: Stage::Fork, errno, .. })
                if errno == Some(rustix::io::Errno::AGAIN.raw_os_error()) =>
            {
                Ok(None)
            }
            Err(Failure { stage: Stage::WorkingDirectory, step, cause, .. }) => {
                Err(Error::config(step, cause, "name a folder that exists in the sandbox"))
            }
            Err(failure) => Err(Error::provider(failure.step, failure.cause)),
        }
    }

    fn files(&self) -> &dyn Files {
        self
    }

    async fn listen(&self, port: u16) -> Result<TcpListener> {
        let step = format!("listen on port {port} in the sandbox");
        let socket = self.tcp_socket(&step, false).await?;
        let listening = socket.bind((Ipv4Addr::LOCALHOST, port).into()).and_then(|()| socket.listen(1024));
        listening
            .map_err(|error| Error::config(step, error, "use a port that nothing in the sandbox has taken"))
    }

    async fn connect(&self, port: u16) -> Result<TcpStream> {
        let step = format!("connect to port {port} in the sandbox");
        let connected =
            match self.tcp_socket(&step, false).await?.connect((Ipv4Addr::LOCALHOST, port).into()).await {
                // A server that was told `localhost` may have taken the other one.
                Err(_) => {
                    self.tcp_socket(&step, true).await?.connect((Ipv6Addr::LOCALHOST, port).into()).await
                }
                connected => connected,
            };
        connected
            .and_then(|stream| stream.set_nodelay(true).map(|()| stream))
            .map_err(|error| Error::provider(step, error))
    }

    async fn pressure(&self) -> Pressure {
        if !self.has_run.load(Ordering::Relaxed) {
            return Pressure::default();
        }
        let mut gauges = vec![self.cgroups.gauges()];
        if self.confined && !(self.cgroups.limit_memory() && self.cgroups.limit_processes()) {
            gauges
                .extend(self.ask::<Gauges>("read the gauges", &Request::Gauges).await.map(|answer| answer.0));
        }
        Pressure {
            memory_kills: gauges.iter().map(|gauges| gauges.memory_kills).sum(),
            process_refusals: gauges.iter().map(|gauges| gauges.process_refusals).sum(),
        }
    }

    async fn is_full(&self) -> bool {
        self.confined
            && self
                .ask::<Gauges>("read the gauges", &Request::Gauges)
                .await
                .is_ok_and(|answer| answer.0.scratch_full)
    }

    fn keep_workspace(&self) -> Result<()> {
        self.lease.keep_workspace()
    }

    fn destroy(&self) -> Result<()> {
        self.ended.get_or_init(|| self.end()).clone()
    }
}

impl Supervised {
    fn end(&self) -> Result<()> {
        // Killing a process namespace's first process ends all the others, and its exit comes after
        // theirs. An unconfined init must end them itself, which it does when its socket is shut.
        if self.confined {
            pidfd_send_signal(&self.init, Signal::KILL).ok();
        }
        self.control.shut_down();
        match self.wait_for_init() {
            Ok(true) => self.lease.settle(),
            Ok(false) => Err(Error::provider("end the sandbox", "a process is stuck in the kernel")
                .with_hint("look for a network file system that does not answer")),
            Err(error) => Err(Error::provider("end the sandbox", error)),
        }
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        if let Err(error) = self.destroy() {
            tracing::warn!("{error}");
        }
    }
}
