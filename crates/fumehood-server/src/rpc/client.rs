//! The command line's end of a detached sandbox's socket.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use fumehood::ErrorKind;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::oneshot;

use super::frame::Frame;
use super::reply::{Failure, failure};
use super::sockets::Sockets;
use crate::lock;

/// `None` once the keeper has gone.
type Waiting = Arc<Mutex<Option<HashMap<u64, oneshot::Sender<Frame>>>>>;

/// A connection to one detached sandbox. Work that it follows ends when it closes.
pub struct Client {
    /// What is known of the sandbox.
    pub facts: Value,
    writer: tokio::sync::Mutex<OwnedWriteHalf>,
    waiting: Waiting,
    count: AtomicU64,
}

/// The answer to a call.
pub struct Answer {
    /// The call's id, which is also that of any work that it started.
    pub id: u64,
    /// Its result.
    pub result: Value,
    /// The bytes that came with it.
    pub body: Vec<u8>,
}

fn problem(step: &str, cause: &str, hint: &str) -> io::Error {
    io::Error::other(failure(ErrorKind::Closed, step, cause, hint).to_string())
}

impl Client {
    /// Every detached sandbox, oldest first.
    pub async fn list() -> io::Result<Vec<Value>> {
        let mut all = Vec::new();
        for id in Sockets::open()?.ids()? {
            // One may end while we look, and one that is stopped must not hide the others.
            let attached = tokio::time::timeout(std::time::Duration::from_secs(2), Self::attach(&id)).await;
            all.extend(attached.ok().and_then(Result::ok).map(|client| client.facts));
        }
        all.sort_by(|a, b| {
            a["created"].as_f64().unwrap_or_default().total_cmp(&b["created"].as_f64().unwrap_or_default())
        });
        Ok(all)
    }

    /// Connects to the sandbox of this id.
    pub async fn attach(id: &str) -> io::Result<Self> {
        let step = format!("attach to {id:?}");
        let missing = || {
            problem(&step, "no detached sandbox has that id, or its time is up", "`fumehood ls` lists them")
        };
        let (reader, writer) = Sockets::open()?.connect(id).await?.ok_or_else(missing)?.into_split();
        let (mut reader, waiting) = (BufReader::new(reader), Arc::new(Mutex::new(Some(HashMap::new()))));
        let version = Frame::read(&mut reader).await.map_err(|_| missing())?.head["version"].take();
        if version != env!("CARGO_PKG_VERSION") {
            return Err(problem(
                &step,
                &format!("version {version} of fumehood started it"),
                "use that version",
            ));
        }
        let mut this =
            Self { facts: Value::Null, writer: writer.into(), waiting: waiting.clone(), count: 1.into() };
        tokio::spawn(async move {
            while let Ok(frame) = Frame::read(&mut reader).await {
                let caller = lock(&waiting)
                    .as_mut()
                    .zip(frame.head["id"].as_u64())
                    .and_then(|(all, id)| all.remove(&id));
                caller.map(|caller| caller.send(frame));
            }
            lock(&waiting).take();
        });
        this.facts = this.call("attach", json!({ "name": id }), Vec::new()).await?.result;
        Ok(this)
    }

    /// Makes a call on the sandbox. `arguments` is an object.
    pub async fn call(&self, method: &str, mut arguments: Value, body: Vec<u8>) -> io::Result<Answer> {
        let (id, (sender, answer)) = (self.count.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        let ended = || problem("use the sandbox", "it has ended", "`fumehood ls` lists those that are left");
        lock(&self.waiting).as_mut().ok_or_else(ended)?.insert(id, sender);
        (arguments["id"], arguments["method"]) = (id.into(), method.into());
        self.writer
            .lock()
            .await
            .write_all(&Frame { head: arguments, body }.encode())
            .await
            .map_err(|_| ended())?;
        let Frame { mut head, body } = answer.await.map_err(|_| ended())?;
        match head.get("error") {
            Some(error) => Err(io::Error::other(Failure::deserialize(error)?.to_string())),
            None => Ok(Answer { id, result: head["result"].take(), body }),
        }
    }
}
