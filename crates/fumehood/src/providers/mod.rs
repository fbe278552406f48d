//! The registry of providers. A new one is a module here and a line in `REGISTRY`.

#[cfg(target_os = "linux")]
mod local;
#[cfg(target_os = "linux")]
mod native;
#[cfg(target_os = "linux")]
mod supervised;

use std::fmt;

use futures_lite::future::Boxed;

#[cfg(target_os = "linux")]
pub use self::supervised::fork_launcher;
use crate::backend::{Backend, Copies, Environment, Facts, Nesting, Recipe};
use crate::{Error, ForwardEnv, Result, SandboxConfigData};

static REGISTRY: &[Provider] = &[
    #[cfg(target_os = "linux")]
    native::NATIVE,
    #[cfg(target_os = "linux")]
    local::LOCAL,
    #[cfg(target_os = "linux")]
    local::PROCESS,
];

/// Something that only some providers can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Capability {
    /// It is a security boundary.
    Isolation,
    /// It enforces `read`, `write` and `hide`.
    Grants,
    /// It enforces `memory`, `cpus`, `max_processes` and `max_disk`.
    Limits,
    /// It enforces `allow_hosts`, a network policy and `secrets`.
    Network,
    /// It can give a command a terminal.
    Terminal,
    /// Its interpreters keep their variables through a timeout.
    KeepsState,
    /// Its Python cells may use every module and builtin, unless the caller restricts them.
    FullPython,
    /// It takes and restores snapshots.
    Snapshot,
    /// It forks a live sandbox.
    Fork,
}

/// A sandbox that has started.
pub(crate) type Started = (Box<dyn Backend>, Facts);

/// A place where code can run.
pub struct Provider {
    name: &'static str,
    isolation: &'static str,
    capabilities: &'static [Capability],
    /// What a template for these settings is made from, if they can have one.
    pub(crate) template: fn(&SandboxConfigData) -> Result<Option<Recipe>>,
    dry_run: fn(&SandboxConfigData) -> Result<String>,
    start: fn(SandboxConfigData, String) -> Boxed<Result<Started>>,
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Provider").field(&self.name).finish()
    }
}

impl Provider {
    /// Every provider in this build.
    pub fn all() -> &'static [Self] {
        REGISTRY
    }

    /// The provider of this name.
    pub fn named(name: &str) -> Result<&'static Self> {
        REGISTRY.iter().find(|provider| provider.name == name).ok_or_else(|| {
            let known: Vec<_> = REGISTRY.iter().map(Self::name).collect();
            let hint = format!("choose one of: {}", known.join(", "));
            Error::config(format_args!("use the provider {name:?}"), "there is none of that name", hint)
        })
    }

    /// Its name, for the `provider` setting.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether it declares a capability.
    pub fn can(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }

    /// Refuses settings that this provider would otherwise ignore.
    pub(crate) fn admit(&self, config: &SandboxConfigData) -> Result<()> {
        let name = self.name;
        let needs = [
            ("read", !config.read.is_empty(), Capability::Grants),
            ("write", !config.write.is_empty(), Capability::Grants),
            ("hide", !config.hide.is_empty(), Capability::Grants),
            ("allow_hosts", config.allow_hosts.is_some(), Capability::Network),
            ("secrets", !config.secrets.is_empty(), Capability::Network),
            ("ca_certs", !config.ca_certs.is_empty(), Capability::Network),
            ("audit_log", config.audit_log.is_some(), Capability::Network),
            ("memory", config.memory.is_some(), Capability::Limits),
            ("cpus", config.cpus.is_some(), Capability::Limits),
            ("max_processes", config.max_processes.is_some(), Capability::Limits),
            ("max_disk", config.max_disk.is_some(), Capability::Limits),
            ("forkable", config.forkable, Capability::Fork),
            ("snapshot", config.snapshot.is_some(), Capability::Snapshot),
        ];
        if let Some((setting, ..)) = needs.into_iter().find(|&(_, set, needed)| set && !self.can(needed)) {
            let hint = format!("use the native provider, or leave {setting} out");
            let cause = format!("the {name} provider has no way to");
            return Err(Error::unsupported(format_args!("enforce {setting}"), cause, hint));
        }
        if let Some(kind) = config.isolation().filter(|kind| *kind != self.isolation) {
            let cause = format!("the isolation of the {name} provider is {:?}", self.isolation);
            let hint = "leave isolation out, or choose another provider";
            return Err(Error::unsupported(format_args!("give the isolation {kind:?}"), cause, hint));
        }
        config.provider_options.keys().next().map_or(Ok(()), |option| {
            let cause = format!("the {name} provider takes no options");
            Err(Error::config(format_args!("set the provider option {option:?}"), cause, "leave it out"))
        })
    }

    pub(crate) fn dry_run(&self, config: &SandboxConfigData) -> Result<String> {
        let timeout = config.timeout().duration().map_or("none".to_owned(), |limit| format!("{limit:?}"));
        let (name, output, rest) = (self.name, config.max_output(), (self.dry_run)(config)?);
        let hosts = config.allow_hosts().unwrap_or_default().iter().map(ToString::to_string).collect();
        let secrets = config
            .secrets
            .iter()
            .flat_map(|(name, secret)| secret.hosts.iter().map(move |host| format!("{name} for {host}")));
        let lists = [
            ("allow_hosts", hosts),
            ("secrets", secrets.collect()),
            ("packages", config.packages.clone()),
            ("preload", config.preload.clone()),
        ];
        let listed = lists.into_iter().filter(|(_, items): &(_, Vec<_>)| !items.is_empty());
        let lists: String = listed
            .map(|(setting, items)| format!("{setting}: {}\n", crate::escape_controls(&items.join(", "))))
            .collect();
        Ok(format!("provider: {name}\ntimeout: {timeout}\nmax_output: {output}\n{lists}{rest}"))
    }

    pub(crate) async fn start(
        &self,
        config: &SandboxConfigData,
        id: &str,
        template: Option<&dyn Copies>,
    ) -> Result<Started> {
        let (backend, mut facts) = match template {
            Some(template) => template.nest(id, Nesting::Warm(config)).await?,
            None => (self.start)(config.clone(), id.to_owned()).await?,
        };
        facts.enforced.set("isolation", self.isolation);
        Ok((backend, facts))
    }
}

/// The caller's variables that `forward_env` selects, or that `by_default` does if it is unset.
fn forwarded(config: &SandboxConfigData, by_default: impl Fn(&str) -> bool) -> Environment {
    let selected = |name: Option<&str>| match config.forward_env() {
        Some(ForwardEnv::All(all)) => *all,
        Some(ForwardEnv::Names(names)) => names.iter().any(|wanted| Some(wanted.as_str()) == name),
        None => name.is_some_and(&by_default),
    };
    std::env::vars_os().filter(|(name, _)| selected(name.to_str())).collect()
}

/// The variables that the caller set.
fn explicit(config: &SandboxConfigData) -> impl Iterator<Item = (std::ffi::OsString, std::ffi::OsString)> {
    config.env.iter().map(|(name, value)| (name.into(), value.into()))
}

/// The environment for a dry run. A value that came from the caller may be a secret, and is not shown.
fn describe_env(env: &Environment, config: &SandboxConfigData) -> String {
    let line = |(name, value): (&std::ffi::OsString, &std::ffi::OsString)| {
        let name = name.to_string_lossy();
        let is_callers = config.env.contains_key(&*name) || std::env::var_os(&*name).as_ref() == Some(value);
        let value = if is_callers { "(from the caller)".into() } else { value.to_string_lossy() };
        format!("  {}\n", crate::escape_controls(&format!("{name}={value}")))
    };
    format!("environment:\n{}", env.iter().map(line).collect::<String>())
}
