//! Finds the triggers that the host has added, moved or put back while the guest was idle, so that they are guarded
//! and not swept.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use fumehood_guard::walk::{Folder, Unlocked};
use fumehood_guard::{Gitlinks, Identity, Kind, Swept, git_dir_of, identity};

use super::triggers::{MOST_FOLDERS, Sealed, Triggers, skip_objects};

/// What tells the host's triggers from the guest's.
#[derive(Clone, Copy)]
pub(super) enum Evidence<'a> {
    /// The guest has never run, so all are the host's.
    Untouched,
    /// The guest has been idle since this sweep.
    Since(&'a Swept),
    /// These files were sealed under another path. A seal moves with its file, so no guest has written them.
    Moved(&'a BTreeSet<Identity>),
}

impl Evidence<'_> {
    /// `place` is the folder of the trigger, or the named path that it lies at or on the way to.
    pub(super) fn is_hosts(self, place: &Path, trigger: &Path) -> bool {
        match self {
            Self::Untouched => true,
            Self::Since(swept) => swept.lacked(place, trigger),
            Self::Moved(sealed) => trigger.symlink_metadata().is_ok_and(|it| sealed.contains(&identity(&it))),
        }
    }
}

impl Triggers {
    /// Looks in the known folders, and where git's indexes and the host's settings lead.
    pub(super) fn adopt(&mut self, gitlinks: &mut Gitlinks, evidence: Evidence<'_>) {
        // A sweep sees only the top of a folder, so having been swept says nothing for one.
        let is_back = |path: &&PathBuf| match evidence {
            Evidence::Since(swept) => swept.precedes(path, path),
            _ => path.symlink_metadata().is_ok() && evidence.is_hosts(path, path),
        };
        self.scope.excluded.extend(self.lapsed.iter().filter(is_back).cloned());

        self.start_pass();
        let (scope, known, mut work_trees) = (self.scope.clone(), self.known.clone(), Vec::new());
        scope.walk_known(&known, gitlinks, |folder| {
            work_trees.extend(folder.find(".git").map(|_| folder.path.clone()));
            self.folder(folder, evidence);
        });
        for (top, git_dir) in work_trees.iter().filter_map(|top| Some((top, git_dir_of(top)?))) {
            let folders = gitlinks.folders_with_triggers(&git_dir).map(|folder| top.join(folder));
            folders.filter(|it| !known.contains(it)).for_each(|it| self.adopt_checked_out(it, evidence));
        }
        scope.named.difference(&scope.trusted).for_each(|path| self.adopt_named(path, evidence));
    }

    /// Looks everywhere, which takes as long as the survey did.
    pub(super) fn adopt_moved(&mut self, evidence: Evidence<'_>) {
        let scope = self.scope.clone();
        scope.walk_all(MOST_FOLDERS, |folder| {
            let is_hosts = |path: &Path| evidence.is_hosts(&folder.path, path);
            let has_repository = folder.find(".git").is_some() && is_hosts(&folder.path.join(".git/config"));
            if has_repository || scope.new_triggers(folder, true).iter().any(|it| is_hosts(&it.path)) {
                self.folder(folder, evidence);
            }
            skip_objects(folder);
        });
    }

    /// The folder has not been swept, so a repository in it may be the guest's. A checkout brings none.
    fn adopt_checked_out(&mut self, folder: PathBuf, evidence: Evidence<'_>) {
        let read = self.scope.contains(&folder).then(|| Folder::read(folder, &mut Unlocked::default()));
        let Some(Ok(folder)) = read else { return };
        for trigger in self.scope.new_triggers(&folder, false) {
            let is_gits =
                trigger.kind != Kind::Program && trigger.kind != Kind::Link || trigger.path.ends_with(".git");
            if !is_gits && evidence.is_hosts(&folder.path, &trigger.path) {
                self.unswept.insert(folder.path.clone());
                match trigger.kind {
                    Kind::Link => self.trust_link(trigger.path),
                    _ => _ = self.guard(&trigger.path, Sealed::Other),
                }
            }
        }
    }

    /// A folder may be a repository's, which is not sealed whole. Hooks are found from their config.
    fn adopt_named(&mut self, path: &Path, evidence: Evidence<'_>) {
        let is_new_link = |step: &&Path| {
            step.is_symlink() && self.scope.contains(step) && !self.scope.trusted.contains(*step)
        };
        let new = path.ancestors().filter(is_new_link).last().unwrap_or(path);
        if new.symlink_metadata().is_ok() && !path.is_dir() && evidence.is_hosts(path, new) {
            self.guard(path, Sealed::Other);
        }
    }
}
