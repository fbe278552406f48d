//! Keeps a running sandbox's guards in place, and sweeps the known repositories.
//!
//! The kernel drops a mount when the host removes or replaces the file beneath, as editors and git do to save it.
//! So guards are mounted again as soon as inotify reports the change, and checked before every call.

mod adoption;
pub(super) mod git_config;
mod grants;
mod guard;
mod hidden;
mod inotify;
mod mounts;
mod triggers;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use fumehood_guard::{Gitlinks, Identity, Swept, TICK, config, walk};
use fumehood_jail::ledger::{self, Item};
use fumehood_jail::plan::{Access, Entry, Node};
use fumehood_jail::protocol::Request;

use self::adoption::Evidence;
use self::grants::OpenGrant;
use self::guard::{Guard, Stamp, stamp};
pub(crate) use self::hidden::Hidden;
use self::inotify::{Changes, Watches};
pub(crate) use self::triggers::{MAX_INCLUDE_DEPTH, Sealed, Triggers, include_path, read_config};
use super::socket::{self, Socket};
use crate::system::discover::trace;
use crate::system::state;
use crate::values::Result;

const STEP: &str = "guard the workspace";

pub(crate) struct Guards {
    triggers: Triggers,
    hidden: Hidden,
    /// `None` without a mount namespace.
    mounts: Option<BTreeMap<PathBuf, Guard>>,
    pins: BTreeMap<PathBuf, Option<Stamp>>,
    /// The names that a hidden path goes by, the links on the way included.
    hidden_names: BTreeSet<PathBuf>,
    /// The grants that have guards, or are swept.
    grants: Vec<OpenGrant>,
    watches: Watches,
    gitlinks: Gitlinks,
    /// Init's answer to [`Request::Activity`] before the last sweep.
    activity: Option<u64>,
    swept: Option<Swept>,
    /// The sealed files that have left their paths since that sweep, and have not been looked for.
    moved: BTreeSet<Identity>,
    /// When the guards were made.
    started: SystemTime,
    record: PathBuf,
    pub(super) warnings: Vec<String>,
}

impl Guards {
    /// Call this before the sandbox starts, so that a file replaced meanwhile is noticed. `entries` are the plan's, if
    /// there is one, and `folders` those in which a pattern could match.
    pub(crate) fn new(
        (triggers, hidden): (Triggers, Hidden),
        entries: Option<&[Entry]>,
        folders: &[PathBuf],
        record: &Path,
    ) -> Result<Option<Self>> {
        if triggers.scope.roots.is_empty() && hidden.paths.is_empty() && !hidden.has_patterns() {
            return Ok(None);
        }
        let (pins, hidden_names, gitlinks, warnings) = Default::default();
        let (watches, mounts, record) = (Watches::new(), entries.map(|_| BTreeMap::new()), record.to_owned());
        let mut this = Self {
            triggers,
            hidden,
            mounts,
            pins,
            hidden_names,
            grants: Vec::new(),
            watches,
            gitlinks,
            activity: Some(0),
            swept: None,
            moved: BTreeSet::new(),
            started: SystemTime::now(),
            record,
            warnings,
        };
        this.note_scope()?;
        folders.iter().for_each(|folder| this.watches.add(folder));
        for Entry { path, node } in
            entries.into_iter().flatten().filter(|entry| !entry.path.starts_with("/proc"))
        {
            let is_in_reach = path.parent().is_some_and(|parent| this.triggers.scope.contains(parent));
            match node {
                Node::Pin if is_in_reach && path.is_symlink() => this.track(path, Node::Pin, true),
                Node::Pin => drop(this.pins.insert(path.clone(), stamp(path))),
                Node::Seal | Node::SealAs(_) | Node::Hide => this.track(path, node.clone(), true),
                Node::Host { access: Access::Read, .. } if is_in_reach => this.track(path, Node::Seal, true),
                _ => {}
            }
        }
        this.trace_hidden();
        this.grants = this.open_grants()?;
        Ok(Some(this))
    }

    /// The host's files show in a fork wherever it has no copy, so there it hides what its parent does. Nothing of it is
    /// swept, since the host runs nothing from there. The first check mounts what is lacking.
    pub(super) fn for_fork(&self, copied: Vec<PathBuf>, record: &Path) -> Result<Option<Self>> {
        let (hidden, mut folders) = (self.hidden.for_fork(copied, self.hidden_paths()), Vec::new());
        let mut paths = hidden.scan(&hidden.grants, |folder| folders.push(folder.to_owned()))?;
        paths.extend(self.hidden_paths());
        paths.retain(|path| !hidden.is_copied(path));
        let mut triggers = Triggers::default();
        triggers.sealed.clone_from(&self.triggers.sealed);
        let mut fork = Self::new((triggers, hidden), Some(&[]), &folders, record)?;
        fork.iter_mut().for_each(|fork| paths.iter().for_each(|path| fork.track(path, Node::Hide, false)));
        Ok(fork)
    }

    pub(super) fn changes(&self) -> Arc<Changes> {
        self.watches.changes.clone()
    }

    pub(super) fn sealed(&self) -> &BTreeMap<PathBuf, Sealed> {
        &self.triggers.sealed
    }

    pub(super) fn hidden_paths(&self) -> Vec<PathBuf> {
        self.mounts
            .iter()
            .flatten()
            .filter(|(_, guard)| guard.node == Node::Hide)
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// Call when the folders beneath the guards have been mounted anew.
    pub(super) fn mount_all(&mut self, init: &Socket) -> Result<()> {
        self.mounts.iter_mut().flatten().for_each(|(_, guard)| guard.stamp = None);
        self.remount(init, true)
    }

    fn note_scope(&self) -> Result<()> {
        ledger::note_scope(&self.record, &self.triggers.scope)
            .map_err(|error| state::unusable(&self.record, error))?;
        let mut missing = self.mounts.iter().flatten().filter(|(_, guard)| guard.is_missing());
        missing.try_for_each(|(path, _)| self.note(Item::Forgotten, path))
    }

    fn note(&self, item: Item, path: &Path) -> Result<()> {
        ledger::note(&self.record, item, path).map_err(|error| state::unusable(&self.record, error))
    }

    fn config_text(&self, path: &Path) -> Option<Vec<u8>> {
        let is_config = self.triggers.sealed.get(path) == Some(&Sealed::Config);
        is_config.then(|| walk::read(path, config::MAX_SIZE).unwrap_or_default())
    }

    fn track(&mut self, path: &Path, node: Node, is_mounted: bool) {
        let is_covered = |mounts: &BTreeMap<PathBuf, Guard>| {
            let is_hidden =
                path.ancestors().any(|above| mounts.get(above).is_some_and(|it| it.node == Node::Hide));
            is_hidden || (node != Node::Hide && mounts.contains_key(path))
        };
        if self.mounts.as_ref().is_some_and(|mounts| !is_covered(mounts)) {
            self.watch_around(path);
            let text = self.config_text(path).filter(|_| node != Node::Hide);
            self.mounts
                .get_or_insert_default()
                .insert(path.to_owned(), Guard::new(path, node, is_mounted, text));
        }
    }

    /// Watches the granted ancestors of `path`, since any of them may be replaced whole.
    fn watch_around(&mut self, path: &Path) {
        let is_granted = |folder: &&Path| self.hidden.grants.iter().any(|grant| folder.starts_with(grant));
        path.ancestors()
            .skip(1)
            .filter(is_granted)
            .collect::<Vec<_>>()
            .iter()
            .for_each(|folder| self.watches.add(folder));
    }

    fn trace_hidden(&mut self) {
        for path in self.hidden.paths.clone() {
            let Some((existing, traced)) =
                path.ancestors().find_map(|above| Some((above, trace(above).ok()?)))
            else {
                continue;
            };
            let real: PathBuf =
                traced.real.iter().chain(path.strip_prefix(existing).unwrap_or(&path)).collect();
            if existing == path && self.hidden.can_cover(&real) {
                self.track(&real, Node::Hide, false);
            }
            for name in traced.links.into_iter().map(|link| link.path).chain([real]) {
                self.watch_around(&name);
                self.hidden_names.insert(name);
            }
        }
    }

    /// Call when inotify has reported a change.
    pub(super) fn on_change(&mut self, init: &Socket) -> Result<()> {
        self.remount(init, false)
    }

    /// Call before each step of a file call. The caller sweeps afterwards.
    pub(super) fn check_mounts(&mut self, init: &Socket) -> Result<()> {
        self.remount(init, true)
    }

    /// Call just before the guest runs something.
    pub(super) fn before_call(&mut self, init: &Socket) -> Result<()> {
        self.remount(init, true)?;
        if self.mounts.iter().flatten().any(|(_, guard)| guard.is_missing()) {
            self.mounts.iter_mut().flatten().for_each(|(_, guard)| guard.end_save_window());
            self.remount(init, true)?;
        }
        self.adopt(init).map(drop)
    }

    /// Call after the guest has run, and periodically. Says whether the guest has been idle.
    pub(super) fn sweep(&mut self, init: &Socket) -> Result<bool> {
        self.remount(init, true)?;
        if self.adopt(init)? {
            return Ok(true);
        }
        self.activity = activity(init)?;
        self.moved.clear();
        let Triggers { scope, known, unswept, .. } = &mut self.triggers;
        known.append(unswept);
        // An image's other users may own some of the folders.
        let with_their_rights = || fumehood_jail::task::sweep_known(&self.record, known);
        let (swept, warnings) = scope.sweep_known(known, &mut self.gitlinks, with_their_rights);
        self.swept = Some(swept);
        self.warnings.extend(warnings);
        Ok(false)
    }

    /// Call just before the sandbox ends, so that the host's changes since the last call are not taken for the guest's.
    pub(super) fn before_end(&mut self, init: &Socket) -> Result<()> {
        self.before_call(init)?;
        let idle = self.swept.as_ref().map_or(self.started, |swept| swept.at)..SystemTime::now() - TICK;
        if !idle.is_empty() && self.is_idle(init)? {
            ledger::note_idle(&self.record, idle).map_err(|error| state::unusable(&self.record, error))?;
        }
        Ok(())
    }

    /// Whether no code of the guest's has run since the last sweep.
    fn is_idle(&self, init: &Socket) -> Result<bool> {
        Ok(activity(init)?.is_some_and(|now| Some(now) == self.activity))
    }

    /// If the guest has been idle, whatever is new is the host's own, and is guarded like the rest.
    fn adopt(&mut self, init: &Socket) -> Result<bool> {
        if self.triggers.scope.roots.is_empty() || !self.is_idle(init)? {
            return Ok(self.triggers.scope.roots.is_empty());
        }
        let (mut found, moved) = (self.triggers.clone(), std::mem::take(&mut self.moved));
        found.adopt(&mut self.gitlinks, self.swept.as_ref().map_or(Evidence::Untouched, Evidence::Since));
        if !moved.is_empty() {
            found.adopt_moved(Evidence::Moved(&moved));
        }
        let count = |it: &Triggers| (it.scope.trusted.len(), it.scope.named.len(), it.scope.excluded.len());
        if count(&found) == count(&self.triggers) {
            return Ok(true);
        }
        // The guest may have woken during the walk.
        if !self.is_idle(init)? {
            return Ok(false);
        }
        // A link that was only pinned may have given way to a trigger.
        let is_new =
            |path: &Path| found.scope.trusted.contains(path) && !self.triggers.scope.trusted.contains(path);
        if let Some(mounts) = &mut self.mounts {
            mounts.retain(|path, guard| guard.node != Node::Pin || !is_new(path));
        }
        self.triggers = found;
        self.note_scope()?;
        self.triggers.sealed.clone().iter().for_each(|(path, kind)| self.track(path, kind.node(path), false));
        self.triggers.links.clone().iter().for_each(|link| self.track(link, Node::Pin, false));
        self.remount(init, true).map(|()| true)
    }
}

pub(super) fn activity(init: &Socket) -> Result<Option<u64>> {
    init.ask_blocking(&Request::Activity, None)
        .map(|(count, _)| count)
        .map_err(|error| socket::failed(STEP, &error))
}
