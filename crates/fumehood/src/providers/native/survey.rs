//! Reads from the host all that a plan depends on, and refuses what cannot be enforced.

use std::path::{Path, PathBuf};

use fumehood_jail::plan::{Access, Entry, Limits, Node};

use super::{git, system};
use crate::config::DEFAULT_MEMORY;
use crate::discover::{self, Footprint, Python, Traced, trace};
use crate::{ByteSize, Error, Result, SandboxConfigData, state};

pub(super) const GENERATED_WORKSPACE: &str = "/workspace";
pub(super) const HOME: &str = "/home/user";
/// Our own files in the guest. No grant can cover this.
pub(super) const OWN: &str = "/.fumehood";

/// Those of them that are written while it runs.
pub(super) const TEMP: &str = "/.fumehood/run";

pub(super) enum Workspace {
    Named(PathBuf),
    Generated,
    InMemory,
    Home,
}

pub(super) struct Survey {
    pub(super) system: Vec<Entry>,
    pub(super) workspace: Workspace,
    /// What the caller granted, a named workspace included.
    pub(super) grants: Vec<(Traced, Access)>,
    pub(super) sealed: Vec<Traced>,
    pub(super) hidden: Vec<Traced>,
    /// What does not exist, so that no mount can guard it, and must not be left behind.
    pub(super) forbidden: Vec<PathBuf>,
    pub(super) python: Result<Python>,
    /// Whether a private environment lies on top of that Python.
    pub(super) has_layer: bool,
    pub(super) node: Option<(PathBuf, Footprint)>,
    pub(super) forkable: bool,
    pub(super) limits: Limits,
    pub(super) warnings: Vec<String>,
}

impl Survey {
    pub(super) fn take(config: &SandboxConfigData) -> Result<Self> {
        let limits = limits(config)?;
        let named = config.workspace().map(|path| discover::folder("workspace", path)).transpose()?;
        let workspace = match &named {
            Some(named) => Workspace::Named(named.real.clone()),
            None if config.template_of.is_some() || config.works_in_home => Workspace::Home,
            None if config.max_disk.is_some() => Workspace::InMemory,
            None => Workspace::Generated,
        };
        let grants = grants(config, named)?;
        let writable: Vec<_> = grants
            .iter()
            .filter(|grant| grant.1 == Access::Write)
            .map(|grant| grant.0.real.clone())
            .collect();
        let python = discover::python(config.python(), &writable);
        if let (Err(error), Some(_)) = (&python, config.python()) {
            return Err(error.clone());
        }
        let is_read_only =
            |python: &Python| !writable.iter().any(|folder| python.executable.starts_with(folder));
        let has_layer = (config.is_online || config.needs_layer || !config.packages.is_empty())
            && python.as_ref().is_ok_and(is_read_only);
        let (system, node, sealed, hidden, warnings) =
            (system::entries(), discover::node(&writable), vec![], vec![], vec![]);
        let mut survey = Self {
            system,
            workspace,
            grants,
            sealed,
            hidden,
            forbidden: Vec::new(),
            python,
            has_layer,
            forkable: config.forkable,
            node,
            limits,
            warnings,
        };
        if matches!(survey.workspace, Workspace::Home) && survey.home() != Path::new(HOME) {
            return Err(Error::config(
                format_args!("work in {HOME}"),
                "a grant shows the host's own there",
                "name a workspace",
            ));
        }
        survey.protect_git(&writable)?;
        survey.hide(config)?;
        Ok(survey)
    }

    /// The workspace as the guest sees it.
    pub(super) fn workspace(&self) -> &Path {
        match &self.workspace {
            Workspace::Named(path) => path,
            Workspace::Home => Path::new(HOME),
            Workspace::Generated | Workspace::InMemory => Path::new(GENERATED_WORKSPACE),
        }
    }

    /// The guest's home: where programs expect it, unless a grant of the host's own lies there.
    pub(super) fn home(&self) -> PathBuf {
        let usual = Path::new(HOME);
        let is_link = self.links().any(|link| usual.starts_with(&link.path));
        if is_link || self.host_access(usual).is_some() {
            Path::new(OWN).join("home")
        } else {
            usual.to_owned()
        }
    }

    pub(super) fn writable(&self) -> impl Iterator<Item = PathBuf> {
        self.grants.iter().filter(|grant| grant.1 == Access::Write).map(|grant| grant.0.real.clone())
    }

    pub(super) fn footprints(&self) -> impl Iterator<Item = &Footprint> {
        self.python
            .iter()
            .map(|python| &python.footprint)
            .chain(self.node.iter().map(|(_, footprint)| footprint))
    }

    /// The links by which granted paths and interpreters were named.
    pub(super) fn links(&self) -> impl Iterator<Item = &discover::Link> {
        self.grants
            .iter()
            .flat_map(|(traced, _)| &traced.links)
            .chain(self.footprints().flat_map(|footprint| &footprint.links))
    }

    pub(super) fn has_path_beneath(&self, folder: &Path) -> bool {
        let granted =
            self.grants.iter().map(|(grant, _)| &grant.real).chain(self.links().map(|link| &link.path));
        granted
            .chain(self.footprints().flat_map(|footprint| &footprint.paths))
            .any(|path| path.starts_with(folder))
    }

    /// What the guest may do at a path because of a grant or the system's folders. The innermost decides.
    pub(super) fn granted_access(&self, path: &Path) -> Option<Access> {
        let system = self.system.iter().filter(|entry| matches!(entry.node, Node::Host { .. }));
        let system = system.map(|entry| (&entry.path, Access::System));
        let grants = self.grants.iter().map(|(traced, access)| (&traced.real, *access));
        let covering = grants.filter(|(folder, _)| path.starts_with(folder)).max();
        covering
            .or_else(|| system.filter(|(folder, _)| path.starts_with(folder)).max())
            .map(|(_, access)| access)
    }

    /// What the guest may do at a path of the host's, if it sees it at all.
    pub(super) fn host_access(&self, path: &Path) -> Option<Access> {
        let is_interpreters = || {
            self.footprints().flat_map(|footprint| &footprint.paths).any(|folder| path.starts_with(folder))
        };
        self.granted_access(path).or_else(|| is_interpreters().then_some(Access::Read))
    }

    fn protect_git(&mut self, writable: &[PathBuf]) -> Result<()> {
        for folder in writable {
            let (sealed, repository) = git::survey(folder)?;
            let redirects = sealed.iter().filter_map(|path| git::redirect_beside(path));
            self.forbidden
                .extend(redirects.filter(|path| writable.iter().any(|folder| path.starts_with(folder))));
            // Granting one of these files by name is the way to lift its protection.
            let sealed = sealed
                .iter()
                .filter_map(|path| trace(path).ok())
                .filter(|traced| !writable.contains(&traced.real));
            self.sealed.extend(sealed);
            // The guest may have written the pointer, so following it must stay the operator's decision.
            if let Some(repository) = repository.filter(|repository| self.host_access(repository).is_none()) {
                let (folder, repository) = (folder.display(), repository.display());
                self.warnings.push(format!(
                    "The git repository of {folder} lies outside the sandbox. To use git, grant it with --write {repository}"
                ));
            }
        }
        Ok(())
    }

    fn hide(&mut self, config: &SandboxConfigData) -> Result<()> {
        for path in config.hide() {
            let on_host = match &self.workspace {
                Workspace::Named(workspace) => Some(workspace.join(path)),
                _ => path.is_absolute().then(|| path.clone()),
            };
            match on_host.as_deref().map(trace) {
                Some(Ok(traced)) => self.add_hidden(traced)?,
                Some(Err(error)) if error.kind() != std::io::ErrorKind::NotFound => {
                    return Err(Error::config(
                        format_args!("hide {}", path.display()),
                        error,
                        "correct the path",
                    ));
                }
                // Masking it in advance would take a placeholder in the caller's folder.
                _ => self
                    .warnings
                    .push(format!("{} is not hidden, because it does not exist.", path.display())),
            }
        }
        self.guard_state()
    }

    /// The state directory holds other sandboxes' files, the records that say what a sweep removes, and
    /// environments that other sandboxes run.
    fn guard_state(&mut self) -> Result<()> {
        let Some(state) =
            trace(&state::location()?).ok().filter(|state| self.granted_access(&state.real).is_some())
        else {
            return Ok(());
        };
        for private in ["live", "workspaces", "temp", "snapshots", "detached"] {
            self.add_hidden(Traced { real: state::folder(private)?, links: Vec::new() })?;
        }
        self.sealed.push(Traced { real: state::folder("environments")?, links: state.links });
        Ok(())
    }

    fn add_hidden(&mut self, traced: Traced) -> Result<()> {
        let path = &traced.real;
        let inner = self.grants.iter().map(|(grant, _)| &grant.real).find(|grant| grant.starts_with(path));
        if let Some(inner) = inner.filter(|_| self.host_access(path).is_some()) {
            let cause = format!("{} is hidden, by `hide` or as the state directory", path.display());
            let hint = "grant a folder outside it, or hide less";
            return Err(
                Error::config(format_args!("grant {}", inner.display()), cause, hint).with_path(inner)
            );
        }
        self.hidden.push(traced);
        Ok(())
    }
}

fn grants(config: &SandboxConfigData, workspace: Option<Traced>) -> Result<Vec<(Traced, Access)>> {
    let mut grants: Vec<_> = workspace.into_iter().map(|traced| (traced, Access::Write)).collect();
    let is_generated = grants.is_empty() && config.template_of.is_none() && !config.works_in_home;
    for (setting, paths, access) in
        [("write", config.write(), Access::Write), ("read", config.read(), Access::Read)]
    {
        for path in paths {
            grants.push((discover::existing(setting, path)?, access));
        }
    }
    for (Traced { real, .. }, access) in &grants {
        let is_kernels =
            ["/proc", "/dev", OWN].iter().any(|own| real.starts_with(own)) && !real.starts_with("/dev/shm");
        let (cause, hint) = if real.parent().is_none() {
            ("it holds the host's sockets and every user's files", "grant the folders that the guest needs")
        } else if is_kernels || (real.starts_with("/sys") && *access == Access::Write) {
            ("the sandbox has its own, and the host's would lead out of it", "leave this grant out")
        } else if is_generated && real.starts_with(GENERATED_WORKSPACE) {
            ("the generated workspace appears at /workspace", "name a workspace, or move the folder")
        } else if grants.iter().any(|(other, other_access)| other.real == *real && other_access != access) {
            ("it is named both as read-only and as writable", "name it once; a workspace is always writable")
        } else {
            continue;
        };
        return Err(Error::config(format_args!("grant {}", real.display()), cause, hint).with_path(real));
    }
    Ok(grants)
}

fn limits(config: &SandboxConfigData) -> Result<Limits> {
    let disk = config.max_disk.map(ByteSize::bytes);
    if disk.is_some() && (config.workspace.is_some() || !config.write.is_empty()) {
        return Err(Error::unsupported(
            "enforce max_disk",
            "a named workspace or a write grant is a folder of the host, whose size only root's quotas can cap",
            "use a generated workspace and copy files in and out, or leave max_disk out",
        ));
    }
    // What is stored in memory counts as memory, so the default makes room for it.
    let memory =
        config.memory.map_or(DEFAULT_MEMORY.bytes().saturating_add(disk.unwrap_or(0)), ByteSize::bytes);
    Ok(Limits {
        memory,
        processes: config.process_limit().into(),
        cpus: config.cpus,
        // Killing a process frees no file, so files alone must never reach the memory limit.
        scratch: disk.map_or(memory / 2, |disk| disk.min(memory - (memory / 4).min(DEFAULT_MEMORY.bytes()))),
        ask_systemd: config.memory.is_some() || config.cpus.is_some(),
    })
}
