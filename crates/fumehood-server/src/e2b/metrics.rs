//! What each sandbox takes, for the SDKs, and what the server has done, for Prometheus.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use fumehood::Usage;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::failure::{Options, Result};
use super::registry::Entry;
use super::{Server, Shared};
use crate::lock;

const SAMPLES: usize = 300;

pub(super) fn routes() -> Router<Arc<Server>> {
    Router::new().route("/sandboxes/{id}/metrics", get(of_sandbox)).route("/metrics", get(of_server))
}

pub(super) fn cpu_count(entry: &Entry) -> u64 {
    let all = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    entry.sandbox.config().cpus().map_or_else(all, |cpus| cpus.ceil() as u64)
}

/// A sample is taken each time that they are asked for, so a sandbox that nobody watches costs nothing.
#[derive(Default)]
pub(super) struct Samples {
    first: OnceCell<Usage>,
    taken: Mutex<VecDeque<(Timestamp, Duration, Value)>>,
}

impl Samples {
    /// A sample of any age, for the limits in it.
    pub(super) async fn limits(&self, entry: &Entry) -> Usage {
        self.first.get_or_try_init(|| entry.sandbox.usage()).await.copied().unwrap_or_default()
    }

    async fn take(&self, entry: &Entry) -> Result<()> {
        let (usage, now, cores) = (entry.sandbox.usage().await?, Timestamp::now(), cpu_count(entry));
        let mut taken = lock(&self.taken);
        let (then, before) =
            taken.back().map_or((entry.started, Duration::ZERO), |(time, used, _)| (*time, *used));
        let share = usage.cpu_time.saturating_sub(before).as_secs_f64()
            / now.duration_since(then).as_secs_f64().max(0.01)
            / cores as f64;
        let sample = json!({
            "timestamp": Timestamp::from_second(now.as_second()).ok(), "timestampUnix": now.as_second(), "cpuCount": cores, "cpuUsedPct": (share * 100.0).min(100.0),
            "memUsed": usage.memory, "memTotal": usage.memory_limit.unwrap_or(0), "memCache": usage.storage.unwrap_or(0),
            "diskUsed": usage.storage.unwrap_or(0), "diskTotal": usage.storage_limit.unwrap_or(0),
        });
        taken.push_back((now, usage.cpu_time, sample));
        if taken.len() > SAMPLES {
            taken.pop_front();
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Span {
    start: Option<i64>,
    end: Option<i64>,
}

async fn of_sandbox(
    State(server): Shared,
    Path(id): Path<String>,
    Options(Span { start, end }): Options<Span>,
) -> Result<Json<Value>> {
    let entry = server.registry.find(&id)?;
    entry.samples.take(&entry).await?;
    let (span, taken) = (start.unwrap_or(i64::MIN)..=end.unwrap_or(i64::MAX), lock(&entry.samples.taken));
    Ok(Json(
        taken
            .iter()
            .filter(|(time, ..)| span.contains(&time.as_second()))
            .map(|(.., sample)| sample.clone())
            .collect(),
    ))
}

/// For each status, how many responses had it and how long their heads took.
#[derive(Default)]
pub(super) struct Counters(Mutex<BTreeMap<u16, (u64, Duration)>>);

impl Counters {
    pub(super) fn count(&self, status: StatusCode, took: Duration) {
        let mut counters = lock(&self.0);
        let (count, time) = counters.entry(status.as_u16()).or_default();
        (*count, *time) = (*count + 1, *time + took);
    }
}

async fn of_server(State(server): Shared) -> String {
    let entries = server.registry.all();
    let paused = entries.iter().filter(|entry| entry.is_paused()).count();
    let mut lines = vec![
        "# HELP fumehood_sandboxes The sandboxes that exist.\n# TYPE fumehood_sandboxes gauge".to_owned(),
        format!("fumehood_sandboxes{{state=\"running\"}} {}\nfumehood_sandboxes{{state=\"paused\"}} {paused}", entries.len() - paused),
        "# HELP fumehood_request_seconds The time until a response begins.\n# TYPE fumehood_request_seconds summary".to_owned(),
    ];
    for (status, (count, time)) in lock(&server.counters.0).iter() {
        lines.push(format!("fumehood_request_seconds_count{{status=\"{status}\"}} {count}"));
        lines.push(format!("fumehood_request_seconds_sum{{status=\"{status}\"}} {}", time.as_secs_f64()));
    }
    lines.push("# HELP fumehood_log_lines_dropped_total Lines that standard error had no room for.".into());
    lines.push("# TYPE fumehood_log_lines_dropped_total counter".into());
    lines.push(format!("fumehood_log_lines_dropped_total {}", super::log::DROPPED.load(Ordering::Relaxed)));
    lines.join("\n") + "\n"
}
