//! The jail's messages, asynchronously.

use std::future::poll_fn;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll, ready};

use fumehood_jail::wire;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::Error;

pub(super) struct Socket(AsyncFd<OwnedFd>);

#[expect(deprecated, reason = "unsound only for a type that can swap its descriptor, which `OwnedFd` cannot")]
pub(super) fn nonblocking(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    AsyncFd::with_interest(fd, interest)
}

impl Socket {
    pub(super) fn new(fd: OwnedFd) -> io::Result<Self> {
        nonblocking(fd, Interest::READABLE | Interest::WRITABLE).map(Self)
    }

    /// Sends at once, or fails if the socket is full.
    pub(super) fn send_now(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        wire::send(self.0.get_ref(), message, fds)
    }

    pub(super) async fn send(
        &self,
        message: &(impl Serialize + Sync),
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        match self.send_now(message, fds) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.0.async_io(Interest::WRITABLE, |fd| wire::send(fd, message, fds)).await
            }
            sent => sent,
        }
    }

    pub(super) fn poll_receive<T: DeserializeOwned>(
        &self,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<(T, Vec<OwnedFd>)>> {
        loop {
            if let Ok(received) =
                ready!(self.0.poll_read_ready(context))?.try_io(|fd| wire::receive(fd.get_ref()))
            {
                return Poll::Ready(received);
            }
        }
    }

    pub(super) async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        poll_fn(|context| self.poll_receive(context)).await
    }

    /// Unlike closing, this also reaches past copies that a forked child of this process holds.
    pub(super) fn shut_down(&self) {
        rustix::net::shutdown(self.0.get_ref(), rustix::net::Shutdown::Both).ok();
    }
}

/// What a failed exchange with init means to the caller.
pub(super) fn failed(step: &str, error: &io::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof => Error::closed(step),
        _ if error.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error()) => {
            Error::provider(step, error).with_hint("raise the limit on open files, with `ulimit -n`")
        }
        _ => Error::provider(step, error),
    }
}
