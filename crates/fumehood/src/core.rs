//! A running sandbox, apart from the type of its network policy. Commands, cells and file calls share it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fumehood_proxy::Rules;
use tokio::task::JoinSet;

use crate::backend::{Backend, Facts, Spec};
use crate::callbacks::Callbacks;
use crate::config::Hooks;
use crate::network::Egress;
use crate::runtime::lock;
use crate::transcript::Transcript;
use crate::{
    Capability, CellError, Error, HostTool, Limit, Output, Provider, Result, SandboxConfigData, files,
    host_tools, packages, runtime,
};

pub(crate) struct Core {
    pub(crate) id: String,
    pub(crate) provider: &'static Provider,
    pub(crate) config: SandboxConfigData,
    pub(crate) facts: Facts,
    pub(crate) transcript: Option<Transcript>,
    pub(crate) egress: Option<Egress>,
    pub(crate) tools: Vec<HostTool>,
    pub(crate) callbacks: Callbacks,
    backend: Box<dyn Backend>,
    /// `None` once the sandbox has ended.
    tasks: Mutex<Option<JoinSet<()>>>,
    keep: AtomicBool,
    warned: AtomicBool,
    ended: AtomicBool,
}

#[derive(Clone, Copy)]
pub(crate) struct Beginning {
    pub(crate) time: Instant,
    denials: u64,
}

impl Core {
    pub(crate) async fn start(
        config: SandboxConfigData,
        hooks: Hooks,
        mut rules: Rules,
        callbacks: Callbacks,
    ) -> Result<Self> {
        let provider = Provider::named(config.provider())?;
        let id = format!("{:016x}", uuid::Uuid::new_v4().as_u128() as u64);
        rules.entries.extend_from_slice(config.allow_hosts().unwrap_or_default());
        let mut resolved = config.clone();
        resolved.is_online |= !rules.entries.is_empty() || rules.custom.is_some();
        if !config.packages.is_empty() {
            resolved.python = Some(packages::environment(&config).await?);
        }
        let (backend, mut facts) = provider.start(&resolved, &id).await?;

        let transcript = Transcript::open(&id, &config, hooks.transcript, &callbacks)?;
        let egress = match provider.can(Capability::Network) {
            true => Some(Egress::prepare(&id, &resolved, rules, &*backend, &mut facts).await?),
            false => None,
        };
        let (tools, tasks) = (hooks.tools, Mutex::new(Some(JoinSet::new())));
        let endpoint = match tools.is_empty() {
            true => None,
            false => {
                Some(host_tools::install(tools.clone(), callbacks.clone(), &*backend, &mut facts).await?)
            }
        };
        let [keep, warned, ended] = [false; 3].map(AtomicBool::new);
        let core = Self {
            id,
            provider,
            config,
            facts,
            transcript,
            egress,
            tools,
            callbacks,
            backend,
            tasks,
            keep,
            warned,
            ended,
        };
        endpoint.into_iter().for_each(|endpoint| core.keep_running(endpoint));
        if let Some(egress) = &core.egress {
            egress.serve(&core).await?;
        }
        if core.config.keep_workspace() {
            core.keep_workspace()?;
        }
        Ok(core)
    }

    /// Runs a server until the sandbox ends.
    pub(crate) fn keep_running(&self, server: impl Future<Output = ()> + Send + 'static) {
        lock(&self.tasks).as_mut().map(|tasks| tasks.spawn(server));
    }

    /// The start of some work, for [`Self::complete`].
    pub(crate) fn begin(&self) -> Beginning {
        Beginning {
            time: Instant::now(),
            denials: self.egress.as_ref().map_or(0, |egress| egress.proxy.position()),
        }
    }

    pub(crate) fn backend(&self) -> &(dyn Backend + 'static) {
        &*self.backend
    }

    /// A guest's path, made absolute.
    pub(crate) fn resolve(&self, path: &Path) -> PathBuf {
        self.facts.workspace.join(path)
    }

    /// A plain process in the workspace, with the sandbox's environment.
    pub(crate) fn spec(&self, program: impl Into<OsString>, args: Vec<OsString>) -> Spec {
        let (program, env, cwd) = (program.into(), self.facts.env.clone(), self.facts.workspace.clone());
        Spec { program, args, env, cwd, stdin: false, merge_stderr: false, terminal: None, channel: false }
    }

    /// Whether Python cells get the restricted namespace.
    pub(crate) fn is_restricted(&self) -> bool {
        let asked_for = self.config.allowed_modules.is_some() || self.config.allowed_builtins.is_some();
        asked_for || !self.provider.can(Capability::FullPython)
    }

    /// A limit, as the error of the work that it ended.
    pub(crate) fn limit_error(&self, limit: Limit, timeout: Option<Duration>) -> CellError {
        let (name, message) = match limit {
            Limit::Timeout => {
                ("TimeoutError", format!("timed out after {:?}s", timeout.unwrap_or_default().as_secs_f64()))
            }
            Limit::Memory => match self.facts.memory {
                Some(memory) => ("MemoryError", format!("killed at the sandbox's memory limit of {memory}")),
                None => ("MemoryError", "killed for want of memory".to_owned()),
            },
            Limit::Cpu => ("CpuLimitError", "used up its processor time".to_owned()),
            Limit::Processes => {
                ("ProcessLimitError", "reached the sandbox's limit on processes and threads".to_owned())
            }
            Limit::Disk => ("DiskLimitError", "filled the sandbox's storage".to_owned()),
        };
        CellError::new(name, message)
    }

    /// Adds what every result has.
    pub(crate) fn complete(&self, output: &mut Output, beginning: Beginning) {
        self.provider.name().clone_into(&mut output.metadata.provider);
        self.facts.enforced.get("isolation").clone_into(&mut output.metadata.isolation);
        output.metadata.duration_ms = beginning.time.elapsed().as_micros() as f64 / 1000.0;
        output.denied =
            self.egress.iter().flat_map(|egress| egress.proxy.denied_since(beginning.denials)).collect();
        if !self.warned.swap(true, Ordering::Relaxed) {
            output.warnings.extend_from_slice(&self.facts.warnings);
        }
    }

    pub(crate) fn keep_workspace(&self) -> Result<()> {
        self.keep.store(true, Ordering::Relaxed);
        self.backend.keep_workspace()
    }

    /// Fails once the sandbox has been destroyed.
    pub(crate) fn check_open(&self, step: &str) -> Result<()> {
        if self.ended.load(Ordering::Relaxed) { Err(Error::closed(step)) } else { Ok(()) }
    }

    /// Blocks until every process has ended and what was made is removed.
    pub(crate) fn destroy(&self) -> Result<()> {
        let is_first = !self.ended.swap(true, Ordering::Relaxed);
        lock(&self.tasks).take();
        let saved = if is_first && self.facts.workspace_is_apart && self.keep.load(Ordering::Relaxed) {
            runtime::block_on(files::save_workspace(self))
        } else {
            Ok(())
        };
        self.backend.destroy().and(saved)
    }
}
