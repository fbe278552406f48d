//! `local`: ordinary processes with the caller's own rights, for development and tests. `process` is the
//! same with Python cells in a restricted namespace, and an interpreter that restarts on a timeout.
//! Neither is a security boundary.

use std::ffi::OsString;
use std::path::PathBuf;

use fumehood_jail::protocol::Part;

use super::supervised::{Lease, Setup, Supervised};
use super::{Capability, Provider, Started, describe_env, explicit, forwarded};
use crate::backend::{Environment, Facts};
use crate::{Enforced, Result, SandboxConfigData, discover};

pub(super) const LOCAL: Provider = Provider {
    name: "local",
    isolation: "none",
    capabilities: &[
        Capability::Terminal,
        Capability::KeepsState,
        Capability::FullPython,
        Capability::Snapshot,
    ],
    template: |_| Ok(None),
    dry_run,
    start: |config, id| Box::pin(start(config, id)),
};

pub(super) const PROCESS: Provider =
    Provider { name: "process", capabilities: &[Capability::Terminal, Capability::Snapshot], ..LOCAL };

/// Enough to find commands and to speak UTF-8.
const FORWARDED: [&str; 6] = ["PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "TERM"];

fn survey(config: &SandboxConfigData) -> Result<(Environment, Result<PathBuf>)> {
    let mut env = forwarded(config, |name| FORWARDED.contains(&name));
    let python = discover::python(config.python(), &[]).map(|python| python.executable);
    if config.python().is_some()
        && let Some(folder) = python.clone()?.parent()
        && let Some(path) = env.get_mut(&OsString::from("PATH"))
    {
        *path = [folder.as_os_str(), path].join(":".as_ref());
    }
    env.extend(explicit(config));
    Ok((env, python))
}

fn dry_run(config: &SandboxConfigData) -> Result<String> {
    config.workspace().map(|path| discover::folder("workspace", path)).transpose()?;
    Ok(format!("isolation: none\n{}", describe_env(&survey(config)?.0, config)))
}

async fn start(config: SandboxConfigData, id: String) -> Result<Started> {
    let (env, python) = survey(&config)?;
    let lease = Lease::new(&id)?;
    let workspace = lease.workspace(&config)?;
    let temp = lease.temp()?;
    let parts = vec![Part { name: "workspace".into(), path: workspace.clone() }];
    let (backend, _) =
        Supervised::start(Setup { lease, plan: None, parts, parent: None, source: None }).await?;
    let mut enforced = Enforced::baseline(config.timeout().duration().is_some());
    let cause = format!("the {} provider runs code with the caller's own rights", config.provider());
    enforced.fall_short(
        "isolation",
        cause,
        "it is no security boundary: use the native provider for untrusted code",
    );
    let facts = Facts {
        enforced,
        host_workspace: workspace.clone(),
        workspace,
        workspace_is_apart: false,
        writable: Vec::new(),
        temp,
        env,
        python,
        memory: None,
        warnings: Vec::new(),
    };
    Ok((Box::new(backend), facts))
}
