//! `native`: namespaces, a minimal root, Landlock, seccomp and cgroups.
//!
//! `survey` reads the host, `plan` turns that into a [`Plan`] without touching anything, and
//! `fumehood-jail` carries the plan out.

mod environment;
mod git;
mod layer;
mod plan;
mod remedies;
mod survey;
mod system;

use std::path::Path;

use fumehood_jail::Cgroups;
use fumehood_jail::protocol::Report;

pub(super) use self::remedies::explain;
use self::survey::Survey;
use super::supervised::{self, Lease, Supervised};
use super::{Capability, Provider, Started, describe_env};
use crate::backend::Facts;
use crate::{ByteSize, Enforced, Result, SandboxConfigData};

pub(super) const NATIVE: Provider = Provider {
    name: "native",
    isolation: "namespaces",
    capabilities: &[
        Capability::Isolation,
        Capability::Grants,
        Capability::Limits,
        Capability::Network,
        Capability::Terminal,
        Capability::KeepsState,
        Capability::FullPython,
    ],
    dry_run,
    start: |config, id| Box::pin(start(config, id)),
};

fn dry_run(config: &SandboxConfigData) -> Result<String> {
    let survey = Survey::take(config)?;
    let plan = plan::plan(&survey, Path::new("(generated)"));
    let warnings: String =
        survey.warnings.iter().map(|text| format!("warning: {}\n", crate::escape_controls(text))).collect();
    Ok(format!("{plan}{}{warnings}", describe_env(&environment::build(config, &survey), config)))
}

async fn start(config: SandboxConfigData, id: String) -> Result<Started> {
    // The launcher loads while we look around.
    supervised::with_launcher(|_| Ok(()))?;
    // First, so that the state directory exists when the survey looks whether it needs hiding.
    let lease = Lease::new(&id)?;
    let survey = Survey::take(&config)?;
    survey.forbidden.iter().try_for_each(|path| lease.remove_at_end(path))?;
    let host_workspace = lease.workspace(&config)?;
    let (backend, report) = Supervised::start(lease, Some(plan::plan(&survey, &host_workspace))).await?;
    let facts = Facts {
        enforced: enforced(&config, backend.cgroups(), &report),
        workspace: survey.workspace().to_owned(),
        writable: survey.writable().chain([host_workspace.clone()]).collect(),
        host_workspace,
        workspace_is_apart: config.max_disk.is_some(),
        temp: survey::TEMP.into(),
        env: environment::build(&config, &survey),
        memory: Some(ByteSize::new(survey.limits.memory)),
        python: survey.python.map(|python| {
            if survey.has_layer { layer::prefix().join("bin/python") } else { python.executable }
        }),
        warnings: survey.warnings,
    };
    Ok((Box::new(backend), facts))
}

fn enforced(config: &SandboxConfigData, cgroups: &Cgroups, report: &Report) -> Enforced {
    let mut enforced = Enforced::baseline(config.timeout().duration().is_some());
    let asked = [("cpus", config.cpus.is_some()), ("max_disk", config.max_disk.is_some())];
    let asked = asked.into_iter().filter(|(_, asked)| *asked).map(|(name, _)| name);
    for name in ["filesystem", "network", "syscalls", "memory", "max_processes"].into_iter().chain(asked) {
        enforced.set(name, "kernel");
    }
    if let Some(version) = cgroups.version() {
        enforced.set("cgroup", &format!("v{version}"));
    }
    if !cgroups.limit_memory() {
        enforced.set("memory", "polled");
        let why = cgroups.shortfall.as_deref().unwrap_or("there is no memory cgroup");
        enforced.fall_short(
            "memory",
            format!("{why}, so a fast guest can overshoot the limit briefly"),
            remedies::CGROUP,
        );
    }
    match report.landlock {
        Some(abi) => enforced.set("landlock", &format!("v{abi}")),
        None => enforced.fall_short(
            "landlock",
            "this kernel has no usable Landlock, so the mounts confine files without a second wall",
            "use Linux 5.19 or later, with landlock in the lsm= boot parameter",
        ),
    }
    enforced
}
