//! Where a guest can write, what was there before it, and the two ways of looking through that.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::Gitlinks;
use crate::triggers::{self, Trigger, git_dir_of, is_git_dir};
use crate::walk::{self, Folder, Reach, Unlocked};

/// The most folders that a look at the known repositories takes in.
const MOST_KNOWN: usize = 20_000;

/// What a sweep goes by. Every path is absolute but those of `hooks_paths`.
#[derive(Debug, Clone, Default)]
pub struct Scope {
    /// The host's folders that the guest can write.
    pub roots: BTreeSet<PathBuf>,
    /// The folders in those that it cannot.
    pub excluded: BTreeSet<PathBuf>,
    /// The triggers that are not the guest's doing, or that it was granted.
    pub trusted: BTreeSet<PathBuf>,
    /// The paths that a trusted trigger names, such as an included config. They need not exist.
    pub named: BTreeSet<PathBuf>,
    /// A relative `core.hooksPath` in the user's or the system's config, which holds in every work tree.
    pub hooks_paths: BTreeSet<PathBuf>,
    /// The time before the sandbox's end in which its guest did not run.
    pub idle: Option<Range<SystemTime>>,
}

impl Scope {
    /// Whether the guest can write at a path.
    pub fn contains(&self, path: &Path) -> bool {
        let innermost = path.ancestors().find(|it| self.roots.contains(*it) || self.excluded.contains(*it));
        innermost.is_some_and(|it| self.roots.contains(it))
            && !path.components().any(|it| it == Component::ParentDir)
    }

    /// Follows a folder that has been renamed.
    pub fn rename(&mut self, from: &Path, to: &Path) {
        let renamed = |path: PathBuf| {
            path.strip_prefix(from).map_or(path.clone(), |rest| to.iter().chain(rest).collect())
        };
        for paths in [&mut self.roots, &mut self.excluded, &mut self.trusted, &mut self.named] {
            *paths = std::mem::take(paths).into_iter().map(renamed).collect();
        }
    }

    /// Whether a file, or a folder with all in it, was made and last changed while the guest was [idle](Self::idle).
    /// No process can set either time.
    pub(crate) fn is_hosts(&self, path: &Path) -> bool {
        let Some((idle, found)) = self.idle.as_ref().zip(path.symlink_metadata().ok()) else { return false };
        let changed = UNIX_EPOCH + Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32);
        let inside = || {
            std::fs::read_dir(path)
                .is_ok_and(|mut all| all.all(|it| it.is_ok_and(|it| self.is_hosts(&it.path()))))
        };
        found.created().is_ok_and(|born| idle.contains(&born))
            && idle.contains(&changed)
            && (!found.is_dir() || inside())
    }

    /// The triggers in a folder that are not trusted. With `follows`, also those behind a link that is not.
    pub fn new_triggers(&self, folder: &Folder, follows: bool) -> Vec<Trigger> {
        let mut found = triggers::in_folder(folder, |link| follows || self.trusted.contains(link));
        found.retain(|trigger| self.contains(&trigger.path) && !self.trusted.contains(&trigger.path));
        found
    }

    /// Visits every folder that the guest can write, up to `most` in each root.
    pub fn walk_all(&self, most: usize, mut visit: impl FnMut(&mut Folder)) -> Reach {
        let mut visit = |folder: &mut Folder| {
            visit(folder);
            let Folder { path, entries, .. } = folder;
            entries.retain(|entry| {
                let is_apart = |inner: PathBuf| self.roots.contains(&inner) || self.excluded.contains(&inner);
                entry.kind.is_dir() && !is_apart(path.join(&entry.name))
            });
        };
        self.roots.iter().map(|root| walk::walk(root, most, &mut visit)).max().unwrap_or(Reach::Whole)
    }

    /// Visits the roots and `folders`, and all that git reaches from those: repositories, submodules, gitlinks and
    /// the records of linked worktrees. Says whether another user's rights kept it out of any.
    pub fn walk_known(
        &self,
        folders: &BTreeSet<PathBuf>,
        gitlinks: &mut Gitlinks,
        mut visit: impl FnMut(&Folder),
    ) -> bool {
        // With each folder goes whether repositories may lie at any depth in it, as a submodule's name has slashes.
        let mut pending: VecDeque<_> =
            self.roots.iter().chain(folders).map(|path| (path.clone(), false)).collect();
        let (mut seen, mut unlocked, mut was_denied) = (BTreeSet::new(), Unlocked::default(), false);
        while let Some((path, holds_repositories)) = pending.pop_front() {
            if !self.contains(&path) || seen.len() >= MOST_KNOWN || !seen.insert(path.clone()) {
                continue;
            }
            let read = Folder::read(path, &mut unlocked);
            was_denied |= matches!(read, Err(rustix::io::Errno::ACCESS));
            let Ok(folder) = read else { continue };
            visit(&folder);
            if is_git_dir(&folder) {
                let inner = ["modules", "worktrees"].into_iter().filter(|name| folder.find(name).is_some());
                pending.extend(inner.map(|name| (folder.path.join(name), true)));
            } else if holds_repositories {
                pending.extend(folder.subfolders().take(MOST_KNOWN).map(|path| (path, true)));
            }
            if let Some(git_dir) = folder.find(".git").and_then(|_| git_dir_of(&folder.path)) {
                pending.extend(gitlinks.of(&git_dir).iter().map(|link| (folder.path.join(link), false)));
                pending.push_back((git_dir, false));
            }
        }
        was_denied
    }
}
