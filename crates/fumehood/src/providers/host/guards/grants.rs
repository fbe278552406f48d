//! Notices that the host has moved or removed a whole grant. Its mount follows the folder, while guards go by paths.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fumehood_guard::{identity, walk};
use fumehood_jail::ledger::Item;
use rustix::fs::OFlags;

use super::{Guards, STEP};
use crate::values::{Error, Result};

pub(super) struct OpenGrant {
    path: PathBuf,
    folder: File,
    /// What the kernel called it at the start.
    name: Option<PathBuf>,
}

enum Loss {
    Removed,
    MovedTo(PathBuf),
    /// It exists, and the kernel has no path for it, as when a network file system has replaced it.
    Unknown,
}

fn name_of(folder: &File) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{}", folder.as_raw_fd())).ok()
}

impl OpenGrant {
    fn new(path: &Path) -> Result<Self> {
        let folder =
            File::from(walk::open(path, OFlags::PATH).map_err(|error| Error::provider(STEP, error))?);
        Ok(Self { path: path.to_owned(), name: name_of(&folder), folder })
    }

    fn loss(&self) -> Option<Loss> {
        let name = name_of(&self.folder).filter(|name| Some(name) != self.name.as_ref())?;
        let found = name.symlink_metadata().map(|found| identity(&found));
        Some(match self.folder.metadata() {
            Ok(held) if held.nlink() == 0 => Loss::Removed,
            Ok(held) if found.is_ok_and(|found| found == identity(&held)) => Loss::MovedTo(name),
            _ => Loss::Unknown,
        })
    }
}

impl Guards {
    /// A grant in a folder that the guest can write is kept track of with the rest of that folder.
    pub(super) fn open_grants(&self) -> Result<Vec<OpenGrant>> {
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

    /// No guard holds in a grant that has been moved, so that is an error. The last sweep goes to where it lies now.
    pub(super) fn check_grants(&mut self) -> Result<()> {
        let losses = Vec::from_iter(self.grants.iter().filter_map(|it| Some((it.path.clone(), it.loss()?))));
        let outcomes = Vec::from_iter(losses.into_iter().map(|(path, loss)| self.lose_grant(&path, &loss)));
        outcomes.into_iter().collect()
    }

    fn lose_grant(&mut self, path: &Path, loss: &Loss) -> Result<()> {
        self.grants.retain(|grant| grant.path != path);
        let ends = |cause: String| Err(Error::config(STEP, cause, "start a new sandbox"));
        let (scope, shown) = (&mut self.triggers.scope, path.display());
        let roots = Vec::from_iter(scope.roots.iter().filter(|root| root.starts_with(path)).cloned());
        let outcome = match loss {
            Loss::Unknown => return ends(format!("{shown} was replaced on the host")),
            Loss::MovedTo(new) => {
                scope.rename(path, new);
                ends(format!("{shown} was moved to {} on the host", new.display()))
            }
            Loss::Removed => {
                scope.roots.retain(|root| !roots.contains(root));
                self.warnings.push(format!(
                    "{shown} was removed on the host. The guest sees no folder that takes its place."
                ));
                if let Some(mounts) = &mut self.mounts {
                    mounts.retain(|guarded, _| !guarded.starts_with(path));
                }
                Ok(())
            }
        };
        self.note_scope()?;
        roots.iter().try_for_each(|root| self.note(Item::Forgotten, root)).and(outcome)
    }
}
