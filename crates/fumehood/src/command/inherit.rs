//! Relays between this process's standard streams and a guest's.
//!
//! Ours may be files, or shared with other programs, so they are left blocking and used from threads.

use std::io;
use std::os::fd::AsFd;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;

use crate::backend::Writer;
use crate::{Chunk, Stream};

/// Whether our standard input is `/dev/null`. Programs such as ripgrep act differently on an empty pipe.
pub(super) fn stdin_is_null() -> bool {
    let identity = |stat: rustix::fs::Stat| (rustix::fs::FileType::from_raw_mode(stat.st_mode), stat.st_rdev);
    rustix::fs::fstat(io::stdin())
        .map_or(true, |stat| Ok(identity(stat)) == rustix::fs::stat("/dev/null").map(identity))
}

/// Copies our standard input to `guest`. Once this is dropped, nothing more is taken from it.
pub(super) async fn relay_stdin(guest: &mut Writer) -> io::Result<()> {
    let (mut cancelled, _cancel_on_drop) = io::pipe()?;
    loop {
        let bytes;
        (bytes, cancelled) = spawn_blocking(|| (read_unless(&cancelled), cancelled)).await?;
        match bytes? {
            bytes if bytes.is_empty() => return Ok(()),
            bytes => guest.write_all(&bytes).await?,
        }
    }
}

fn read_unless(cancelled: &impl AsFd) -> io::Result<Vec<u8>> {
    let (stdin, mut bytes) = (rustix::stdio::stdin(), Vec::with_capacity(64 << 10));
    loop {
        let mut fds = [PollFd::new(cancelled, PollFlags::IN), PollFd::new(&stdin, PollFlags::IN)];
        retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[0].revents().is_empty() {
            return Ok(bytes);
        }
        match rustix::io::read(stdin, spare_capacity(&mut bytes)) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            read => return Ok(read.map(|_| bytes)?),
        }
    }
}

/// Writes a chunk to our own stream of the same kind.
pub(super) async fn write(Chunk { stream, bytes }: Chunk) -> io::Result<()> {
    let fd = if stream == Stream::Stdout { rustix::stdio::stdout() } else { rustix::stdio::stderr() };
    let write_all = move || {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match rustix::io::write(fd, rest) {
                Ok(written) => rest = &rest[written..],
                // Whoever shares the stream may have made it non-blocking.
                Err(Errno::AGAIN | Errno::INTR) => drop(poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None)),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    };
    spawn_blocking(write_all).await?
}
