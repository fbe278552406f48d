//! The protocol between the Python package and the binary. It is internal: each side checks the other's
//! version.
//!
//! The client sends `{"id", "sandbox", "method", ...}` and gets `{"id", "result"}` or `{"id", "error"}`.
//! Calls run side by side. Streams are pulled with further calls, which gives back pressure for free.
//! `{"cancel": id}` drops a call, and with it the work that it began.

mod callbacks;
mod calls;
mod frame;
mod reply;
mod sandboxes;
mod streams;

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::process::{PidfdFlags, Resource, Rlimit, getppid, getrlimit, pidfd_open, setrlimit};
use serde_json::json;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use self::frame::Frame;
use self::sandboxes::Sandboxes;

/// Serves the parent process on standard input, which must be a Unix socket, until the parent closes it
/// or dies. Every sandbox then ends.
pub async fn serve_parent() -> io::Result<()> {
    // Each sandbox takes about ten descriptors. The launcher is already running, so guests keep the old limit.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    // A forked child of the parent may keep the socket open.
    let parent = pidfd_open(getppid().ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?;
    let parent = tokio::net::unix::pipe::Receiver::from_owned_fd_unchecked(parent)?;
    tokio::select! {
        served = serve(UnixStream::from_std(socket)?) => served,
        died = parent.readable() => died,
    }
}

async fn serve(socket: UnixStream) -> io::Result<()> {
    let (reader, mut writer) = socket.into_split();
    let (replies, mut outbox) = mpsc::channel::<Frame>(16);
    writer.write_all(&Frame::from(json!({ "version": env!("CARGO_PKG_VERSION") })).encode()).await?;
    let write = async {
        while let Some(reply) = outbox.recv().await {
            writer.write_all(&reply.encode()).await?;
        }
        Ok(())
    };
    let ended: io::Result<()> = tokio::select! {
        written = write => written,
        read = dispatch(BufReader::new(reader), replies) => read,
    };
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    ended.or_else(|error| {
        if matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) { Ok(()) } else { Err(error) }
    })
}

async fn dispatch(
    mut reader: impl tokio::io::AsyncRead + Unpin,
    replies: mpsc::Sender<Frame>,
) -> io::Result<()> {
    let (sandboxes, mut tasks) = (Arc::new(Sandboxes::default()), JoinSet::new());
    let mut running = HashMap::<u64, AbortHandle>::new();
    loop {
        let request = Frame::read(&mut reader).await?;
        while tasks.try_join_next().is_some() {}
        running.retain(|_, task| !task.is_finished());
        if let Some(id) = request.head["cancel"].as_u64() {
            running.remove(&id).inspect(|task| task.abort());
            continue;
        }
        let id = request.head["id"].as_u64().ok_or(io::ErrorKind::InvalidData)?;
        let (sandboxes, replies) = (sandboxes.clone(), replies.clone());
        let answer = async move {
            let reply = match sandboxes.answer(id, request).await {
                Ok(Frame { head, body }) => Frame { head: json!({ "id": id, "result": head }), body },
                Err(failure) => json!({ "id": id, "error": failure }).into(),
            };
            replies.send(reply).await.ok();
        };
        running.insert(id, tasks.spawn(answer));
    }
}
