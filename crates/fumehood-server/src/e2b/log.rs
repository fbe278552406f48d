//! Lines of JSON on standard error. A reader that has stalled costs lines, and never holds the server up.

use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::oneshot;

const BACKLOG: usize = 8192;

/// How many lines there was no room for.
pub(super) static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Each line may come with someone to tell once it is out.
static LINES: LazyLock<SyncSender<(String, Option<oneshot::Sender<()>>)>> = LazyLock::new(|| {
    let (sender, lines) = sync_channel::<(String, _)>(BACKLOG);
    let write = move || {
        lines.into_iter().for_each(|(line, _waiter)| _ = std::io::stderr().write_all(line.as_bytes()))
    };
    std::thread::Builder::new().name("log".into()).spawn(write).ok();
    sender
});

pub(super) fn log(event: &str, fields: Value) {
    let mut line = json!({ "time": jiff::Timestamp::now(), "event": event });
    line.as_object_mut()
        .zip(fields.as_object())
        .into_iter()
        .for_each(|(line, fields)| line.extend(fields.clone()));
    if LINES.try_send((format!("{line}\n"), None)).is_err() {
        DROPPED.fetch_add(1, Ordering::Relaxed);
    }
}

/// Gives what is waiting a moment to go out.
pub(super) async fn flush() {
    let (waiter, written) = oneshot::channel();
    LINES.try_send((String::new(), Some(waiter))).ok();
    tokio::time::timeout(Duration::from_secs(1), written).await.ok();
}
