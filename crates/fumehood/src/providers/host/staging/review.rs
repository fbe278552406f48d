//! Decides what becomes of each difference: whether it counts, is held back, or is in conflict with the host's work.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use fumehood_guard::harmless::{check_change, is_harmless};
use fumehood_guard::walk::{self, Unlocked};
use fumehood_guard::{Kind, Scope, config};

use super::super::guards::{Sealed, Triggers};
use super::git::{self, Part};
use super::mountinfo::mounts_in;
use super::record::Record;
use super::scan::{Difference, Scan, open_hosts, open_staged};
use crate::values::{Change, ChangeKind};

const RUNS: &str = "git, an editor or an agent on the host would run it unasked";
const ENDS_REPOSITORY: &str = "it removes a git repository";
const MAKES_REPOSITORY: &str = "it makes a git repository of files that the host has";
const MOUNT_POINT: &str = "it is a mount point on the host, and cannot be replaced";

#[derive(Clone)]
pub(super) struct Hold {
    /// Naming this path, or one beneath it, applies the change.
    pub(super) key: PathBuf,
    why: &'static str,
    /// For git's config: what is applied meanwhile.
    pub(super) harmless: Option<Vec<u8>>,
}

impl Hold {
    /// Whether even naming it does not apply it.
    pub(super) fn is_final(&self) -> bool {
        self.why == MOUNT_POINT
    }
}

#[derive(derive_more::Deref)]
pub(super) struct Verdict {
    #[deref]
    pub(super) difference: Difference,
    pub(super) part: Option<Part>,
    pub(super) hold: Option<Hold>,
    pub(super) is_conflict: bool,
    /// Whether only a `write` grant keeps it from being held.
    pub(super) is_granted: bool,
}

pub(super) struct Review {
    /// In the order of their paths.
    pub(super) verdicts: Vec<Verdict>,
    pub(super) unlocked: Unlocked,
    /// What the host had that it runs unasked.
    pub(super) scope: Scope,
}

/// What is held beneath each path, and why.
struct Rules<'a> {
    record: &'a Record,
    held: BTreeMap<PathBuf, (Kind, &'static str)>,
    /// What would be held but for a `write` grant.
    granted: BTreeSet<PathBuf>,
    /// The records of the host's other worktrees. The guest's git prunes them, since it cannot see those.
    foreign: BTreeSet<PathBuf>,
}

impl Review {
    /// `triggers` is a survey of the host's folders.
    pub(super) fn new(mut scan: Scan, triggers: Triggers, record: &Record) -> Self {
        let is_packed = |it: &&Difference| {
            it.path.ends_with("packed-refs")
                && it.path.parent().is_some_and(|it| scan.repositories.contains(it))
        };
        let shadowing =
            Vec::from_iter(scan.differences.iter().filter(is_packed).flat_map(|it| record.shadowing(it)));
        scan.differences.extend(shadowing);
        scan.differences.sort_by(|a, b| a.path.cmp(&b.path));
        scan.differences.dedup_by(|a, b| a.path == b.path);
        let (rules, replaced) =
            (Rules::new(&scan, &triggers, record), record.replaced_folders(&scan.differences));
        // From the last, so that a folder is judged after what it holds.
        let (mut verdicts, mut kept) = (Vec::new(), BTreeMap::<PathBuf, Option<Hold>>::new());
        kept.extend(record.hidden.iter().chain(&scan.left_out).map(|path| (path.clone(), None)));
        let mounts = if record.is_copy { mounts_in(&record.folders) } else { Vec::new() };
        let mut packed = git::Packed::default();
        for difference in scan.differences.into_iter().rev() {
            let path = difference.path.clone();
            let part = git::part_of(&path, &record.folders, &scan.repositories);
            let is_busy = mounts.contains(&path) && !(difference.was_dir() && difference.is_dir());
            let busy = is_busy.then(|| Hold { key: path.clone(), why: MOUNT_POINT, harmless: None });
            let mut hold = busy.or_else(|| rules.hold(&difference));
            let is_whole_repository = hold.as_ref().is_some_and(|it| it.why == ENDS_REPOSITORY);
            let mut is_conflict = record.is_conflict(&difference, part, &replaced, &mut packed);
            let mut counts = rules.counts(&difference, part, &mut is_conflict) || is_whole_repository;
            // A folder cannot go while something in it stays.
            if difference.was_dir() && !difference.is_dir() && !is_whole_repository {
                let inner =
                    Vec::from_iter(kept.range(path.clone()..).take_while(|it| it.0.starts_with(&path)));
                let why = inner.iter().find_map(|it| it.1.as_ref()).map(|it| it.why);
                counts &= inner.iter().all(|it| it.1.is_some());
                hold = hold.or(why.map(|why| Hold { key: path.clone(), why, harmless: None }));
            }
            // A folder may have been made only to mount a hidden file in.
            if difference.old.is_none() && difference.is_dir() {
                let has_change = verdicts.last().is_some_and(|it: &Verdict| it.path.starts_with(&path));
                counts &= has_change
                    || !record.hidden.range(path.clone()..).next().is_some_and(|it| it.starts_with(&path));
            }
            let is_granted = path.ancestors().any(|above| rules.granted.contains(above));
            if !counts || hold.is_some() {
                kept.insert(path, hold.clone().filter(|_| counts));
            }
            verdicts.extend(counts.then_some(Verdict { difference, part, hold, is_conflict, is_granted }));
        }
        verdicts.reverse();
        Self { verdicts, unlocked: scan.unlocked, scope: triggers.scope }
    }

    /// As users see them: without git's own files unless the host would run them, or a folder that has a change in it.
    pub(super) fn changes<'a>(
        verdicts: impl IntoIterator<Item = &'a Verdict>,
        workspace: &Path,
    ) -> Vec<Change> {
        let (mut all, mut changes) = (verdicts.into_iter().peekable(), Vec::new());
        while let Some(it) = all.next() {
            let is_implied = match (it.old, it.new) {
                (Some(_), Some(_)) => false,
                _ => all.peek().is_some_and(|next| next.path.starts_with(&it.path)),
            };
            if !is_implied && (it.part.is_none() || it.hold.is_some() || it.is_granted) {
                let kind = match (it.old, it.new) {
                    (None, _) => ChangeKind::Added,
                    (_, None) => ChangeKind::Deleted,
                    _ => ChangeKind::Modified,
                };
                let path = it.path.strip_prefix(workspace).unwrap_or(&it.path).to_owned();
                changes.push(Change { path, kind, held: it.hold.as_ref().map(|hold| hold.why.to_owned()) });
            }
        }
        changes
    }
}

impl<'a> Rules<'a> {
    fn new(scan: &Scan, triggers: &Triggers, record: &'a Record) -> Self {
        let mut held = BTreeMap::from_iter(scan.triggers.iter().map(|it| (it.path.clone(), (it.kind, RUNS))));
        for path in triggers.scope.named.iter().chain(&triggers.links) {
            // An included config may have any name.
            let kind =
                if triggers.sealed.get(path) == Some(&Sealed::Config) { Kind::Config } else { Kind::Program };
            held.entry(path.clone()).or_insert((kind, RUNS));
        }
        let find = |path: &Path| {
            let found = scan.differences.binary_search_by(|it| it.path.as_path().cmp(path));
            found.ok().map(|index| &scan.differences[index])
        };
        for folder in &scan.new_repositories {
            let is_hosts = |path: &Path| path.parent() == Some(folder) && path.symlink_metadata().is_ok();
            if scan.triggers.iter().any(|it| is_hosts(&it.path)) {
                held.insert(folder.clone(), (Kind::Program, MAKES_REPOSITORY));
            }
        }
        let outside = triggers.sealed.iter().filter(|(_, kind)| **kind == Sealed::Backlink);
        let foreign = BTreeSet::from_iter(outside.filter_map(|(path, _)| Some(path.parent()?.to_owned())));
        let ended = scan.ended_repositories.iter().filter(|folder| !foreign.contains(*folder));
        held.extend(ended.map(|folder| (folder.clone(), (Kind::Program, ENDS_REPOSITORY))));
        let granted = record.granted.iter().filter(|path| held.contains_key(*path)).cloned().collect();
        // A link that the guest has only kept is no reason to hold what lies behind it.
        held.retain(|path, (kind, _)| {
            !record.granted.contains(path) && (*kind != Kind::Link || find(path).is_some())
        });
        Self { record, held, granted, foreign }
    }

    fn hold(&self, it: &Difference) -> Option<Hold> {
        let outermost = it.path.ancestors().filter_map(|above| self.held.get_key_value(above)).last();
        // A link in place of a folder would lead git to another file.
        let inner = self.held.range(it.path.clone()..).next().filter(|(key, _)| key.starts_with(&it.path));
        let (key, &(kind, why)) = outermost.or(inner.filter(|_| it.new.is_some() && !it.is_dir()))?;
        let is_file = it.new.is_some_and(|new| new.kind().is_file());
        let is_sample = it.path.extension().is_some_and(|it| it == "sample");
        let hold =
            Hold { key: if it.path.starts_with(key) { key } else { &it.path }.clone(), why, harmless: None };
        match kind {
            // `git init` copies samples there, and runs none of them.
            Kind::Hooks if it.old.is_none() && it.is_dir() && it.path == *key => None,
            Kind::Hooks if is_file && it.old.is_none() && is_sample && !self.held.contains_key(&it.path) => {
                None
            }
            Kind::Config if is_file && it.path == *key && it.old.is_none_or(|old| old.kind().is_file()) => {
                harmless_part(it)
                    .map_or(Some(hold.clone()), |part| Some(Hold { harmless: Some(part?), ..hold }))
            }
            _ => Some(hold),
        }
    }

    /// Whether it is a change at all. That may settle a conflict.
    fn counts(&self, it: &Difference, part: Option<Part>, is_conflict: &mut bool) -> bool {
        match part {
            _ if it.path.ancestors().any(|above| self.foreign.contains(above)) => false,
            Some(Part::Lock) => false,
            Some(Part::Object) => {
                *is_conflict = false;
                it.old.is_none() || self.record.pending.contains(&it.path)
            }
            Some(Part::Message) => !*is_conflict,
            Some(Part::Index) if it.old.is_some() => {
                let old = git::index_digest(open_hosts(&it.path));
                let new = it.new.and_then(|_| git::index_digest(open_staged(&it.staged)));
                let base = self.record.identities.get(&it.path).cloned();
                *is_conflict &= old.is_none() || old != base || self.record.conflicts.contains(&it.path);
                new.is_none() || (new != old && new != base)
            }
            _ => true,
        }
    }
}

/// The guest's config without what it may not add, or `None` inside if that is all of it.
fn harmless_part(it: &Difference) -> Option<Option<Vec<u8>>> {
    let old = it.old.map_or(Ok(Vec::new()), |_| walk::read(&it.path, config::MAX_SIZE)).ok()?;
    let new = walk::read_open(&open_staged(&it.staged).ok()?, config::MAX_SIZE).ok()?;
    if check_change(&old, &new).is_ok() {
        return Some(None);
    }
    let (before, after) = (config::parse(&old).entries, config::parse(&new).entries);
    let kept = Vec::from_iter(after.iter().filter(|entry| is_harmless(entry) || before.contains(entry)));
    let has_changed = it.old.is_none() || !kept.iter().copied().eq(&before);
    Some(config::render(kept)).filter(|text| has_changed && check_change(&old, text).is_ok()).map(Some)
}
