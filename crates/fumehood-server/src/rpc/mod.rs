//! The protocol between the Python package and the binary, and on the sockets of detached sandboxes. It is internal: each side checks the other's
//! version.
//!
//! The client sends `{"id", "sandbox", "method", ...}` and gets `{"id", "result"}` or `{"id", "error"}`.
//! Calls run side by side. Streams are pulled with further calls, which gives back pressure for free.
//! `{"cancel": id}` drops a call, and with it the work that it began.

mod callbacks;
mod calls;
mod client;
pub(crate) mod frame;
mod keeper;
mod reply;
mod sandboxes;
mod sockets;
mod streams;

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use serde_json::json;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

pub use self::client::{Answer, Client};
use self::frame::Frame;
pub use self::keeper::Keeper;
use self::sandboxes::Sandboxes;

/// Takes standard input, which must be a Unix socket.
fn take_stdin() -> io::Result<UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

/// Serves the parent process on standard input until the parent closes it or dies. Every sandbox then ends.
pub async fn serve_parent() -> io::Result<()> {
    crate::raise_file_limit()?;
    tokio::select! {
        served = serve(take_stdin()?, None) => served,
        died = parents_death() => died,
    }
}

/// A forked child of the parent may keep the socket open.
#[cfg(target_os = "linux")]
async fn parents_death() -> io::Result<()> {
    use rustix::process::{PidfdFlags, getppid, pidfd_open};
    let parent = pidfd_open(getppid().ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?;
    tokio::net::unix::pipe::Receiver::from_owned_fd_unchecked(parent)?.readable().await
}

#[cfg(not(target_os = "linux"))]
async fn parents_death() -> io::Result<()> {
    let parent = rustix::process::getppid();
    while rustix::process::getppid() == parent {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
    Ok(())
}

/// Serves standard input likewise, but detaches the sandbox that is made there, and stays for it.
pub async fn serve_and_keep() -> io::Result<()> {
    let keeper = Keeper::new()?;
    let mut first = tokio::spawn(serve(take_stdin()?, Some(keeper.clone())));
    tokio::select! {
        _ = &mut first => {}
        () = keeper.first_sandbox() => {}
    }
    keeper.finish().await;
    Ok(())
}

async fn serve(socket: UnixStream, keeper: Option<Arc<Keeper>>) -> io::Result<()> {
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
        read = dispatch(BufReader::new(reader), replies, Sandboxes::new(keeper)) => read,
    };
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    ended.or_else(|error| {
        if matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) { Ok(()) } else { Err(error) }
    })
}

async fn dispatch(
    mut reader: impl tokio::io::AsyncRead + Unpin,
    replies: mpsc::Sender<Frame>,
    sandboxes: Sandboxes,
) -> io::Result<()> {
    let (sandboxes, mut tasks) = (Arc::new(sandboxes), JoinSet::new());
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
