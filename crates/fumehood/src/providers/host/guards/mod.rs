//! Keeps a running sandbox's guards in place, and sweeps the known repositories.
//!
//! The kernel drops a mount when the host removes or replaces the file beneath, as editors and git do to save it.
//! So guards are mounted again as soon as inotify reports the change, and checked before every call.

pub(super) mod git_config;
mod grants;
mod guard;
mod hidden;
mod inotify;
mod triggers;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fumehood_guard::{Gitlinks, Swept, config, walk};
use fumehood_jail::Failure;
use fumehood_jail::ledger::{self, Item};
use fumehood_jail::plan::{Access, Entry, Node};
use fumehood_jail::protocol::{FileCall, FileReply, Request};

use self::grants::{Loss, OpenGrant};
use self::guard::{Event, Guard, Stamp, stamp};
pub(crate) use self::hidden::Hidden;
use self::inotify::{Changes, Watches};
use self::triggers::MOST_GUARDS;
pub(crate) use self::triggers::{MAX_INCLUDE_DEPTH, Sealed, Triggers, include_path, read_config};
use super::socket::{self, Socket};
use super::with_launcher;
use crate::system::discover::trace;
use crate::system::state;
use crate::values::{Error, Result};

const STEP: &str = "guard the workspace";
/// The most that the kernel's coarse clock, which gives file times, runs behind.
const TICK: Duration = Duration::from_millis(10);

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
    /// When every folder was last searched for the host's triggers, unless one has left its path since.
    walked: Option<SystemTime>,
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
            walked: Some(SystemTime::now()),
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

    /// A grant in a folder that the guest can write is kept track of with the rest of that folder.
    fn open_grants(&self) -> Result<Vec<OpenGrant>> {
        let (scope, hidden) = (&self.triggers.scope, &self.hidden);
        let hides = |grant: &&PathBuf| {
            let has_hidden = self.hidden_names.iter().any(|name| name.starts_with(grant));
            !hidden.is_copied(grant) && (has_hidden || hidden.may_hold_a_match(grant))
        };
        let grants = BTreeSet::from_iter(hidden.grants.iter().filter(hides).chain(&scope.roots));
        let is_outermost =
            |grant: &&PathBuf| grant.is_dir() && grant.parent().is_none_or(|it| !scope.contains(it));
        grants.into_iter().filter(is_outermost).map(|grant| OpenGrant::new(grant)).collect()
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
            for link in &traced.links {
                self.triggers.scope.contains(&link.path).then(|| self.track(&link.path, Node::Pin, false));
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
        let Triggers { scope, known, .. } = &self.triggers;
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
        let mut found = self.triggers.clone();
        found.adopt(&mut self.gitlinks, self.swept.as_ref());
        // A checkout or a rename may have put triggers where none was known.
        let idle_since = self.swept.as_ref().map_or(self.started, |swept| swept.at);
        if self.walked.is_none_or(|walked| self.gitlinks.changed_after(walked.max(idle_since))) {
            self.walked = Some(SystemTime::now());
            found.adopt_everywhere(self.swept.as_ref());
        }
        let count = |it: &Triggers| (it.scope.trusted.len(), it.scope.named.len());
        if count(&found) == count(&self.triggers) {
            return Ok(true);
        }
        // The guest may have woken during the walk.
        if !self.is_idle(init)? {
            return Ok(false);
        }
        self.triggers = found;
        self.note_scope()?;
        self.triggers.sealed.clone().iter().for_each(|(path, kind)| self.track(path, kind.node(path), false));
        self.triggers.links.clone().iter().for_each(|link| self.track(link, Node::Pin, false));
        self.remount(init, true).map(|()| true)
    }

    /// Mounts the missing guards. Unless `is_thorough`, only a change that inotify reported starts a check.
    fn remount(&mut self, init: &Socket, is_thorough: bool) -> Result<()> {
        self.check_grants()?;
        let Some(mounts) = &self.mounts else { return Ok(()) };
        let changed = self.watches.take();
        let concerns = |path: &PathBuf| {
            let beneath = |first: Option<&PathBuf>| first.is_some_and(|first| first.starts_with(path));
            beneath(mounts.range(path.clone()..).next().map(|it| it.0))
                || beneath(self.hidden_names.range(path.clone()..).next())
        };
        let is_concerned = is_thorough || changed.as_ref().is_none_or(|paths| paths.iter().any(concerns));
        let tops = changed.map_or_else(|| self.hidden.grants.clone(), Vec::from_iter);
        let matches = self.hidden.scan(&tops, |folder| self.watches.add(folder))?;
        if !is_concerned && matches.is_empty() {
            return Ok(());
        }
        for path in Vec::from_iter(matches.into_iter().filter(|path| self.hidden.can_cover(path))) {
            // A guest that wrote the file itself would otherwise find it empty, and not know why.
            if self.mounts.as_ref().is_some_and(|mounts| !mounts.contains_key(&path))
                && !self.is_idle(init)?
            {
                let path = path.display();
                self.warnings
                    .push(format!("{path} is new and matches `hide`, so the guest now sees it empty."));
            }
            self.track(&path, Node::Hide, false);
        }
        self.trace_hidden();
        let stale = self.stale()?;
        if stale.is_empty() {
            return Ok(());
        }
        stale.iter().try_for_each(|(path, _)| self.make_mount_point(init, path))?;
        let were_lacking = self.mount(init, &stale)?;
        for ((path, stamp), was_lacking) in stale.into_iter().zip(were_lacking) {
            self.watch_around(&path);
            // It stays stale, and is tried again.
            let Some(was_lacking) = was_lacking else { continue };
            let before = self.mounts.as_mut().and_then(|mounts| mounts.get_mut(&path)?.text.take());
            if let Some(before) = before.filter(|_| was_lacking)
                && !self.is_idle(init)?
            {
                self.vet(init, &path, &before)?;
            }
            let text = self.config_text(&path);
            if let Some(guard) = self.mounts.as_mut().and_then(|mounts| mounts.get_mut(&path)) {
                (guard.stamp, guard.text) = (Some(stamp), text.filter(|_| guard.node != Node::Hide));
            }
        }
        Ok(())
    }

    /// No guard holds in a grant that has been moved, so that is an error. The last sweep goes to where it lies now.
    fn check_grants(&mut self) -> Result<()> {
        while let Some((index, loss)) =
            self.grants.iter().enumerate().find_map(|(at, it)| Some((at, it.loss()?)))
        {
            let (path, scope) = (self.grants.swap_remove(index).path, &mut self.triggers.scope);
            let roots = Vec::from_iter(scope.roots.iter().filter(|root| root.starts_with(&path)).cloned());
            match &loss {
                Loss::Removed => scope.roots.retain(|root| !roots.contains(root)),
                Loss::MovedTo(new) => scope.rename(&path, new),
            }
            self.note_scope()?;
            roots.iter().try_for_each(|root| self.note(Item::Forgotten, root))?;
            let Loss::MovedTo(new) = loss else {
                self.mounts.iter_mut().for_each(|mounts| mounts.retain(|it, _| !it.starts_with(&path)));
                let path = path.display();
                self.warnings.push(format!(
                    "{path} was removed on the host. The guest sees no folder that takes its place."
                ));
                continue;
            };
            let cause = format!("{} was moved to {} on the host", path.display(), new.display());
            return Err(Error::config(STEP, cause, "start a sandbox on the new path"));
        }
        Ok(())
    }

    /// The guards whose file has changed. The sweep no longer spares a path from which the host has removed its file.
    fn stale(&mut self) -> Result<Vec<(PathBuf, Stamp)>> {
        let (mut stale, mut notes, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        self.mounts.get_or_insert_default().retain(|path, guard| {
            let now = stamp(path);
            let exemption = self.triggers.exemption(path);
            match exemption.and_then(|item| Some((item, guard.observe(path, now)?))) {
                None => {}
                Some((item, Event::Saved)) => notes.push((item, path.clone())),
                Some((_, Event::Removed)) => notes.push((Item::Forgotten, path.clone())),
                Some((item, Event::Expired)) => {
                    notes.push((Item::Forgotten, path.clone()));
                    self.triggers.forget(path);
                    // What a setting guards is guarded whenever it is there.
                    if item == Item::Trusted && guard.node != Node::Hide {
                        self.swept
                            .iter_mut()
                            .for_each(|swept| swept.moved.extend(guard.stamp.map(|it| it.0)));
                        self.walked = None;
                        return false;
                    }
                }
            }
            match now {
                None => missing.push(path.clone()),
                Some(now) => stale.extend((Some(now) != guard.stamp).then(|| (path.clone(), now))),
            }
            now.is_some() || guard.is_missing() || guard.node != Node::Hide
        });
        missing.iter().for_each(|path| self.watch_around(path));
        notes.into_iter().try_for_each(|(item, path)| self.note(item, &path)).map(|()| stale)
    }

    /// An overlay may remember that a file was missing, and find it later. So an empty one is put in its way, to mount on.
    fn make_mount_point(&self, init: &Socket, path: &Path) -> Result<()> {
        let Some(top) = self.hidden.staged.iter().find(|folder| path.starts_with(folder)) else {
            return Ok(());
        };
        let call = |path: &Path, call| {
            let answer =
                init.ask_blocking::<Result<FileReply, i32>>(&Request::File(path.to_owned(), call), None);
            answer.map(|(reply, _)| reply.is_ok()).map_err(|error| socket::failed(STEP, &error))
        };
        let steps = Vec::from_iter(path.ancestors().take_while(|step| step != top));
        for step in steps.into_iter().rev() {
            if !call(step, FileCall::Stat { follow: false })? {
                let making = if step == path { FileCall::Create { mode: None } } else { FileCall::MakeDir };
                if !call(step, making)? {
                    let hint = "let the guest write that folder, or hide it whole";
                    return Err(Error::config(
                        STEP,
                        format_args!("{} has appeared, and cannot be hidden", path.display()),
                        hint,
                    ));
                }
            }
        }
        Ok(())
    }

    /// Mounts the `stale` guards, and says of each whether its mount was missing, or `None` if its path has gone.
    fn mount(&mut self, init: &Socket, stale: &[(PathBuf, Stamp)]) -> Result<Vec<Option<bool>>> {
        let (mounts, scope) = (self.mounts.get_or_insert_default(), &self.triggers.scope);
        if mounts.len() > 2 * MOST_GUARDS {
            let hint = "hide their folders instead";
            return Err(Error::config(STEP, "there are too many files to hide", hint));
        }
        // A pin copies the mounts beneath it, so the pins come first.
        let mut entries = Vec::new();
        for path in stale.iter().flat_map(|(path, _)| path.ancestors().skip(1)) {
            let now = stamp(path);
            if scope.contains(path)
                && !scope.roots.contains(path)
                && self.pins.insert(path.to_owned(), now) != Some(now)
            {
                entries.push(Entry { path: path.to_owned(), node: Node::Pin });
            }
        }
        let cover = |path: &PathBuf| Some(Entry { path: path.clone(), node: mounts.get(path)?.node.clone() });
        let pins = Vec::from_iter(entries.iter().map(|pin| pin.path.clone()));
        entries.extend(stale.iter().filter_map(|(path, _)| cover(path)));
        let ((), namespaces) =
            init.ask_blocking(&Request::Namespaces, None).map_err(|error| socket::failed(STEP, &error))?;
        let reply = with_launcher(|launcher| launcher.guard(entries, &namespaces))?;
        let (outcome, _) = socket::receive_blocking::<Result<Vec<Option<bool>>, Failure>>(&reply)
            .map_err(|error| Error::provider(STEP, error))?;
        let mut were_lacking =
            outcome.map_err(|failure| Error::provider(failure.step, failure.cause))?.into_iter();
        let gone = pins.iter().zip(&mut were_lacking).filter(|(_, was_lacking)| was_lacking.is_none());
        gone.for_each(|(path, _)| _ = self.pins.remove(path));
        Ok(were_lacking.collect())
    }

    fn vet(&mut self, init: &Socket, path: &Path, before: &[u8]) -> Result<()> {
        let cause = match git_config::vet_replacement(path, before) {
            Ok(warning) => {
                self.warnings.extend(warning);
                return Ok(());
            }
            Err(cause) => cause,
        };
        init.ask_blocking::<()>(&Request::EndAll, None).ok();
        let outcome = git_config::restore(path, before)
            .map_or("check it".into(), |()| "its earlier text is back".to_owned());
        let cause = format!(
            "{} was replaced while the guest ran, and cannot be checked ({cause}); {outcome}",
            path.display()
        );
        Err(Error::provider(STEP, cause))
    }
}

pub(super) fn activity(init: &Socket) -> Result<Option<u64>> {
    init.ask_blocking(&Request::Activity, None)
        .map(|(count, _)| count)
        .map_err(|error| socket::failed(STEP, &error))
}
