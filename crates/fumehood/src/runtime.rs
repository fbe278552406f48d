//! The library's own Tokio runtime. It drives every socket and timer, so that the public futures work
//! under any executor and a sandbox outlives whichever one made it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;

use crate::{Error, Result};

static RUNTIME: LazyLock<Result<Runtime>> = LazyLock::new(|| {
    // They only move bytes, and each takes a tenth of a millisecond to start.
    #[cfg(target_os = "linux")]
    let threads =
        rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count() as usize / 4).clamp(1, 4);
    #[cfg(not(target_os = "linux"))]
    let threads = 2;
    let built =
        Builder::new_multi_thread().worker_threads(threads).thread_name("fumehood").enable_all().build();
    built.map_err(|error| Error::provider("start the library's threads", error))
});

pub(crate) fn handle() -> Result<&'static Handle> {
    RUNTIME.as_ref().map(Runtime::handle).map_err(Error::clone)
}

/// Polls `future` on the caller's thread, with our runtime as the current one.
pub(crate) async fn enter<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let handle = handle()?;
    let mut future = pin!(future);
    poll_fn(|context| {
        let _entered = handle.enter();
        future.as_mut().poll(context)
    })
    .await
}

/// Runs `future` to its end from code that cannot await, such as `Drop`.
pub(crate) fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    // Inside a caller's Tokio task, a spent budget would wait for a scheduler that we are blocking.
    futures_lite::future::block_on(tokio::task::unconstrained(enter(future)))
}

/// Sleeps for `duration`, or for ever.
pub(crate) async fn sleep(duration: Option<Duration>) {
    match duration {
        Some(duration) => tokio::time::sleep(duration).await,
        None => std::future::pending().await,
    }
}

/// A task that ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Scoped<T = ()>(pub(crate) JoinHandle<T>);

impl<T> Drop for Scoped<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Locks `mutex`. No lock here guards a state that a panic could leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
