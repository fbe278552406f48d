//! The SDKs repeat a request that failed on the way. One with the same `Idempotency-Key` gets the first one's answer.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::Request;
use axum::http::response::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use tokio::sync::OnceCell;
use tower_service::Service;

use super::failure::Failure;
use super::guard::text;
use crate::lock;

const REMEMBERED: usize = 2048;
const LONGEST_KEY: usize = 512;

type Reply = Arc<OnceCell<(Parts, Bytes)>>;

#[derive(Default)]
pub(super) struct Replies(Mutex<VecDeque<(String, Reply)>>);

impl Replies {
    fn slot(&self, key: String) -> Reply {
        let mut replies = lock(&self.0);
        if let Some((_, reply)) = replies.iter().find(|(known, _)| *known == key) {
            return reply.clone();
        }
        let reply = Reply::default();
        replies.truncate(REMEMBERED - 1);
        replies.push_front((key, reply.clone()));
        reply
    }

    /// The work is a task of its own, so a client that vanishes leaves nothing half done.
    pub(super) async fn answer(&self, mut router: Router, request: Request) -> Response {
        let key = text(request.headers(), "idempotency-key").filter(|_| request.method() == Method::POST);
        let key = key.map(|key| format!("{} {key}", request.uri().path()));
        if key.as_ref().is_some_and(|key| key.len() > LONGEST_KEY) {
            return Failure::invalid("the Idempotency-Key is too long").into_response();
        }
        let reply = key.map(|key| self.slot(key)).unwrap_or_default();
        let work = async move {
            let first = async {
                let Ok(response) = router.call(request).await;
                // A failure is not remembered, so that trying again can succeed.
                if !response.status().is_success() {
                    return Err(response);
                }
                let (parts, body) = response.into_parts();
                Ok((parts, to_bytes(body, usize::MAX).await.unwrap_or_default()))
            };
            let answered = reply.get_or_try_init(|| first).await.cloned();
            answered
                .map_or_else(|failed| failed, |(parts, body)| Response::from_parts(parts, Body::from(body)))
        };
        tokio::spawn(work)
            .await
            .unwrap_or_else(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error).into_response())
    }
}
