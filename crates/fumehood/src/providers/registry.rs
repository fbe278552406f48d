//! Every provider, and the refusal of settings that one cannot honour. A new provider is a module and a line here.

use super::Provider;
use crate::settings::{Lifetime, Settings};
use crate::values::{Capability, Error, Result, ids};

static REGISTRY: &[Provider] = &[
    #[cfg(target_os = "linux")]
    super::host::NATIVE,
    #[cfg(target_os = "linux")]
    super::host::LOCAL,
    #[cfg(target_os = "linux")]
    super::process::PROCESS,
    #[cfg(feature = "docker")]
    super::docker::DOCKER,
    #[cfg(feature = "kubernetes")]
    super::kubernetes::KUBERNETES,
    #[cfg(feature = "e2b")]
    super::e2b::E2B,
    #[cfg(feature = "daytona")]
    super::daytona::DAYTONA,
    #[cfg(target_os = "linux")]
    super::graalpy::GRAALPY,
];

impl Provider {
    /// Every provider in this build.
    pub fn all() -> &'static [Self] {
        REGISTRY
    }

    /// The provider of this name.
    pub fn named(name: &str) -> Result<&'static Self> {
        REGISTRY.iter().find(|provider| provider.name == name).ok_or_else(|| {
            let cause = match name {
                "docker" | "kubernetes" | "e2b" | "daytona" => {
                    format!("this build lacks the cargo feature {name}")
                }
                "native" | "local" | "process" | "graalpy" => "it needs Linux".to_owned(),
                _ => "there is none of that name".to_owned(),
            };
            let known: Vec<_> = REGISTRY.iter().map(Self::name).collect();
            let hint = format!("choose one of: {}", known.join(", "));
            Error::config(format_args!("use the provider {name:?}"), cause, hint)
        })
    }

    /// The one that a sandbox with this id can be attached to through, from any client.
    pub(crate) fn of_sandbox(id: &str) -> Option<&'static Self> {
        let is_own = |provider: &&Self| {
            let digits = id.strip_prefix(provider.id_prefix).filter(|_| provider.can(Capability::Attach));
            digits.is_some_and(ids::is_id)
        };
        REGISTRY.iter().find(is_own)
    }

    /// The one that these settings select.
    pub(crate) fn of(settings: &Settings) -> Result<&'static Self> {
        let named = Self::named(&settings.provider)?;
        Ok((named.choose)(settings)?.unwrap_or(named))
    }

    /// Refuses settings that this provider would otherwise ignore.
    pub(crate) fn admit(&self, settings: &Settings) -> Result<()> {
        if let Lifetime::Attached(id) = &settings.lifetime
            && Self::of_sandbox(id).is_none_or(|provider| provider.name != self.name)
        {
            let cause = "it is not the id of a container or a Pod of this provider's";
            let hint = "give what `id` returned, or for a detached sandbox use `fumehood exec`";
            return Err(Error::config(format_args!("attach to {id:?}"), cause, hint));
        }
        let Some(&(setting, needed)) = settings.needs.iter().find(|(_, needed)| !self.meets(*needed)) else {
            return self.check_isolation(settings, self.isolation);
        };
        let able: Vec<_> = REGISTRY.iter().filter(|other| other.meets(needed)).map(Self::name).collect();
        let otherwise = match setting {
            "workspace" | "read" | "write" => "copy the files with upload and download".to_owned(),
            "packages" => "install them beforehand".to_owned(),
            _ => format!("leave {setting} out"),
        };
        let hint = match able.join(" or ") {
            _ if Self::named(self.name)?.meets(needed) => {
                format!("use the isolation \"namespaces\", or {otherwise}")
            }
            names if names.is_empty() => otherwise,
            names => format!("use the {names} provider, or {otherwise}"),
        };
        let cause = format!("{} has no way to", self.title());
        Err(Error::unsupported(format_args!("enforce {setting}"), cause, hint))
    }

    /// Limits are one way to give a sandbox its size.
    fn meets(&self, need: Capability) -> bool {
        self.can(need) || (need == Capability::Size && self.can(Capability::Limits))
    }
}
