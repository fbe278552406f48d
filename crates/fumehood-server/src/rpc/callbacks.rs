//! Calls from a sandbox to the client's own code: host tools and a custom network policy. The client pulls
//! each question, and sends its answer.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use fumehood::{DomainRequest, HostTool, NetworkPolicy};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::calls::lock;

/// Each question takes a thread of the client's until it is answered, even if its guest has hung up.
const MAX_UNANSWERED: usize = 16;

pub(super) type Answer = Result<Value, String>;

/// A tool, as the client describes it.
#[derive(Deserialize)]
pub(super) struct ToolSpec {
    name: String,
    description: String,
    /// Each with whether it takes text.
    parameters: Vec<(String, bool)>,
}

pub(super) struct Callbacks {
    count: AtomicU64,
    turns: Arc<Semaphore>,
    asked: mpsc::UnboundedSender<Value>,
    questions: tokio::sync::Mutex<mpsc::UnboundedReceiver<Value>>,
    unanswered: Mutex<HashMap<u64, (oneshot::Sender<Answer>, OwnedSemaphorePermit)>>,
}

/// Asks the client's function. Anything but a clear yes is a refusal.
pub(super) struct Policy(Arc<Callbacks>);

impl NetworkPolicy for Policy {
    async fn check(&self, request: &DomainRequest) -> bool {
        self.0.clone().ask(None, json!([request.host(), request.port()])).await == Ok(Value::Bool(true))
    }
}

impl Callbacks {
    pub(super) fn new() -> Arc<Self> {
        let ((asked, questions), turns) =
            (mpsc::unbounded_channel(), Arc::new(Semaphore::new(MAX_UNANSWERED)));
        Arc::new(Self {
            count: 0.into(),
            turns,
            asked,
            questions: questions.into(),
            unanswered: Mutex::default(),
        })
    }

    /// `tool` is `None` for the network policy.
    async fn ask(self: Arc<Self>, tool: Option<String>, arguments: Value) -> Answer {
        let turn = self.turns.clone().acquire_owned().await.map_err(|error| error.to_string())?;
        let (number, (sender, answer)) = (self.count.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        lock(&self.unanswered).insert(number, (sender, turn));
        self.asked.send(json!({ "question": number, "tool": tool, "arguments": arguments })).ok();
        answer.await.map_err(|error| error.to_string())?
    }

    pub(super) fn tool(self: &Arc<Self>, ToolSpec { name, description, parameters }: ToolSpec) -> HostTool {
        let callbacks = self.clone();
        let tool = HostTool::new(name.clone(), move |arguments| {
            callbacks.clone().ask(Some(name.clone()), arguments)
        });
        let add = |tool: HostTool, (name, is_text): (String, bool)| {
            if is_text { tool.text_parameter(name) } else { tool.parameter(name) }
        };
        parameters.into_iter().fold(tool.description(description), add)
    }

    pub(super) fn policy(self: &Arc<Self>) -> Policy {
        Policy(self.clone())
    }

    /// The next question, or null once there will be no more.
    pub(super) async fn next(&self) -> Value {
        self.questions.lock().await.recv().await.unwrap_or_default()
    }

    pub(super) fn answer(&self, question: u64, answer: Answer) {
        lock(&self.unanswered).remove(&question).map(|(sender, _)| sender.send(answer));
    }

    pub(super) fn close(&self) {
        self.asked.send(Value::Null).ok();
    }
}
