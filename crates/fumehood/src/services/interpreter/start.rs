//! Starts a worker: as a new process, or as a fork of a template or of another worker.

use std::time::Duration;

use tokio::time::timeout;

use super::frames::Frame;
use super::language::{self, Language};
use super::output_buffer::OutputBuffer;
use super::worker::{Raw, Worker};
use crate::backend::{Control, Event, Pressure, Runner, Spec};
use crate::services::core::Core;
use crate::values::{Error, Result, text};

const TIMEOUT: Duration = Duration::from_secs(120);

impl Worker {
    pub(super) async fn start(core: &Core, language: Language, buffer: &mut OutputBuffer) -> Result<Self> {
        let step = format!("start the {language} interpreter");
        let before = core.backend().pressure().await;
        if let Some(template) = core.template().filter(|_| language == Language::Python) {
            let permit = template.queue.acquire().await;
            let admitted = Self::admit(core, &step, &*template.interpreter).await;
            drop(permit);
            match admitted {
                Ok(worker) => {
                    let started = worker
                        .handshake(core, &step, &language::warm_startup(core, &template.core), before, buffer)
                        .await;
                    return started.map(|(worker, _)| worker);
                }
                Err(error) => {
                    buffer.warn(&format!("The interpreter started cold, because {}.", error.cause()))
                }
            }
        }
        Self::spawn(core, &step, language, language.runner(core)?, before, buffer).await
    }

    pub(super) async fn template(core: &Core) -> Result<Self> {
        let runner = language::template(core)?;
        let step = "start a template";
        let before = Pressure::default();
        Self::spawn(core, step, Language::Python, runner, before, &mut OutputBuffer::new(0)).await
    }

    /// Has the interpreter `parent` fork into the sandbox of `core`. Also gives warnings of what the fork lost.
    pub(crate) async fn fork(core: &Core, parent: &dyn Control) -> Result<(Self, Vec<String>)> {
        let step = "fork the interpreter";
        let mut worker = Self::admit(core, step, parent).await?;
        (worker.is_pristine, worker.owes_standby) = (false, true);
        worker.handshake(core, step, b"{}\n", Pressure::default(), &mut OutputBuffer::new(0)).await
    }

    async fn spawn(
        core: &Core,
        step: &str,
        language: Language,
        (spec, startup): (Spec, Vec<u8>),
        before: Pressure,
        buffer: &mut OutputBuffer,
    ) -> Result<Self> {
        let process = core.backend().spawn(spec).await?.ok_or_else(|| Error::no_room(step))?;
        Self::new(language, process)
            .handshake(core, step, &startup, before, buffer)
            .await
            .map(|(worker, _)| worker)
    }

    /// The fork runs no guest code until the handshake, which comes only after init has examined it.
    async fn admit(core: &Core, step: &str, parent: &dyn Control) -> Result<Self> {
        let (process, handoff) = core.open(step)?.admit().await?;
        let mut worker = Self::new(Language::Python, process);
        parent.request_fork(handoff).map_err(|error| {
            Error::provider(step, format_args!("the interpreter does not answer: {error}"))
        })?;
        let verdict = async {
            loop {
                if let Raw::Event(Event::Admitted(verdict)) = worker.next_raw().await? {
                    return Result::<_>::Ok(verdict);
                }
            }
        };
        let verdict = timeout(TIMEOUT, verdict).await.unwrap_or(Ok(Err("it did not answer".to_owned())))?;
        verdict.map(|()| worker).map_err(|why| {
            let (cause, hint) =
                why.split_once('\n').unwrap_or((&why, "take a snapshot, which needs no interpreter"));
            Error::unsupported(step, cause, hint)
        })
    }

    async fn handshake(
        mut self,
        core: &Core,
        step: &str,
        startup: &[u8],
        before: Pressure,
        buffer: &mut OutputBuffer,
    ) -> Result<(Self, Vec<String>)> {
        self.send(startup);
        let mut startup_output = OutputBuffer::new(2000);
        let launcher_hint = match core.facts.runner {
            Runner::Launcher { hint, .. } if self.language == Language::Python => Some(hint),
            _ => None,
        };
        let refusal = |cause: &str, hint| Error::unsupported(step, text::shorten(cause, 600), hint);
        let ready = async {
            loop {
                match self.next_raw().await? {
                    Raw::Frame(Frame::Ready { problem, warnings }) => return Ok(Ok((problem, warnings))),
                    Raw::Frame(Frame::Imported { files }) => self.imported = files,
                    Raw::Event(Event::Exited(exit)) => return Ok(Err(exit.status)),
                    Raw::Event(Event::Output(chunk)) => {
                        [&mut startup_output, buffer].into_iter().for_each(|it| it.captures.push(&chunk))
                    }
                    _ => {}
                }
            }
        };
        let outcome = timeout(TIMEOUT, ready).await.map_err(|_| Error::provider(step, "it did not answer"));
        match (outcome.flatten()?, launcher_hint) {
            (Ok((None, warnings)), _) => {
                warnings.iter().for_each(|warning| startup_output.warn(warning));
                self.mark();
                tracing::debug!(id = core.id, language = %self.language, "the interpreter is ready");
                Ok((self, startup_output.finish().warnings))
            }
            (Ok((Some(problem), _)), Some(hint)) => Err(refusal(&problem, hint)),
            (Err(_), Some(hint)) => Err(refusal(startup_output.finish().stderr_text().trim(), hint)),
            (Ok((Some(problem), _)), None) => {
                let hint = match self.language {
                    Language::Kernel(_) => language::CHOICES,
                    Language::TypeScript => "put a newer Node on the PATH",
                    _ => "change that setting",
                };
                Err(Error::config(step, text::shorten(&problem, 2000), hint))
            }
            (Err(status), None) if status.exit_code() == 127 => Err(Error::unsupported(
                step,
                format_args!("{} is not on the guest's PATH", self.language.program()),
                "install it on the host, or in the image",
            )),
            (Err(status), None) => Err(match core.backend().blame(before).await {
                Some(limit) => Error::config(step, core.limit_error(limit, None).message, "raise that limit"),
                None => Error::provider(
                    step,
                    format_args!("it ended with {status}: {}", startup_output.finish().stderr_text().trim()),
                ),
            }),
        }
    }
}
