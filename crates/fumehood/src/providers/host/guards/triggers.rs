//! Finds what to make read-only: the triggers that are the host's own, and all that they name in turn.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fumehood_guard::config::{self, Entry};
use fumehood_guard::harmless::is_harmless;
use fumehood_guard::walk::{self, Folder, Reach};
use fumehood_guard::{Kind, Scope, Trigger, c_path, git_dir_of, is_git_dir, read_pointer};
use fumehood_jail::ledger::Item;
use fumehood_jail::plan::Node;

use super::adoption::Evidence;
use crate::system::discover::{Link, Traced, trace};
use crate::values::{Error, Result};

/// Git's own bound on nested includes.
pub(crate) const MAX_INCLUDE_DEPTH: usize = 10;
pub(super) const MOST_FOLDERS: usize = 1_000_000;
/// Each guard takes a few mounts, of which the kernel allows 100,000.
pub(super) const MOST_GUARDS: usize = 5000;

/// githooks(5), for a `core.hooksPath` that is the work tree itself.
#[rustfmt::skip]
const HOOKS: [&str; 28] = [
    "applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit", "prepare-commit-msg",
    "commit-msg", "post-commit", "pre-rebase", "post-checkout", "post-merge", "pre-push", "pre-receive", "update",
    "proc-receive", "post-receive", "post-update", "reference-transaction", "push-to-checkout", "pre-auto-gc",
    "post-rewrite", "sendemail-validate", "fsmonitor-watchman", "p4-changelist", "p4-prepare-changelist",
    "p4-post-changelist", "p4-pre-submit", "post-index-change",
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Sealed {
    /// Git's config, whose harmless keys the guest may change.
    Config,
    /// The `gitdir` of a linked worktree that lies outside.
    Backlink,
    Other,
}

impl Sealed {
    pub(crate) fn node(self, path: &Path) -> Node {
        match (self, path.parent().and_then(Path::to_str)) {
            // Git prunes the record of a worktree whose path does not exist, or is another's too.
            (Self::Backlink, Some(record)) => Node::SealAs(format!("{record}\n")),
            _ => Node::Seal,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Triggers {
    pub(crate) scope: Scope,
    /// The paths that a `write` grant has opened.
    pub(crate) lifted: BTreeSet<PathBuf>,
    pub(crate) sealed: BTreeMap<PathBuf, Sealed>,
    /// The links on the way to the sealed paths.
    pub(crate) links: BTreeSet<PathBuf>,
    /// The folders that have a trigger.
    pub(super) known: BTreeSet<PathBuf>,
    /// Those that join them at the next sweep. Until then, they may hold anything of the guest's.
    pub(super) unswept: BTreeSet<PathBuf>,
    /// The hidden and read-only paths that the host has removed at some time.
    pub(super) lapsed: BTreeSet<PathBuf>,
    /// The config files that have been read in this pass, each with the work tree that it was read for.
    read: BTreeSet<(PathBuf, Option<PathBuf>)>,
}

/// The entries of a config file, if it is there.
pub(crate) fn read_config(file: &Path) -> Vec<Entry> {
    let text = file.canonicalize().and_then(|real| walk::read(&real, config::MAX_SIZE));
    config::parse(&text.unwrap_or_default()).entries
}

fn from_home(path: &Path) -> PathBuf {
    path.strip_prefix("~")
        .ok()
        .and_then(|rest| Some(dirs::home_dir()?.join(rest)))
        .unwrap_or_else(|| path.to_owned())
}

/// The file that an entry of `file` includes, under whatever condition.
pub(crate) fn include_path(entry: &Entry, file: &Path) -> Option<PathBuf> {
    let is_include = matches!(entry.parts(), (b"include", None, b"path") | (b"includeif", Some(_), b"path"));
    file.parent()
        .filter(|_| is_include && entry.path() != Path::new(""))
        .map(|folder| folder.join(from_home(entry.path())))
}

/// Git's objects take 256 folders. A trigger among them is not the host's.
pub(super) fn skip_objects(folder: &mut Folder) {
    if folder.path.ends_with(".git/objects") {
        folder.entries.clear();
    }
}

impl Triggers {
    pub(crate) fn new(lifted: BTreeSet<PathBuf>) -> Self {
        Self { lifted, ..Self::default() }
    }

    /// Finds all existing triggers. `user_config` is the files that git reads in every repository.
    pub(crate) fn survey(&mut self, user_config: &[PathBuf]) -> Result<()> {
        self.scope.trusted.extend(self.lifted.iter().cloned());
        user_config.iter().for_each(|file| self.config(file, None, 0));
        // A repository around the workspace may keep its hooks in it.
        for above in self.scope.roots.clone().iter().flat_map(|root| root.ancestors().skip(1)) {
            self.work_tree(above, Evidence::Untouched);
        }
        let untouched = self.scope.clone();
        let reach = untouched.walk_all(MOST_FOLDERS, |folder| {
            self.folder(folder, Evidence::Untouched);
            skip_objects(folder);
        });
        let cause = match reach {
            Reach::TooMany => "it has more than a million folders".to_owned(),
            Reach::Failed => "its folders cannot be read, for want of descriptors or memory".to_owned(),
            _ if self.sealed.len() > MOST_GUARDS => {
                format!("it has more than {MOST_GUARDS} git and editor files to guard")
            }
            _ => {
                self.seal_other_names();
                return Ok(());
            }
        };
        let hint = "name a smaller folder, or hide the large ones in it";
        Err(Error::config("guard the workspace", cause, hint))
    }

    /// Config files are read anew from here on.
    pub(super) fn start_pass(&mut self) {
        self.read.clear();
    }

    /// No guest can change what lies in a sealed folder, whatever the host does there.
    fn is_in_sealed(&self, path: &Path) -> bool {
        path.ancestors().skip(1).any(|above| self.sealed.contains_key(above))
    }

    /// Why the sweep spares a path in the guest's reach, as the ledger has it.
    pub(super) fn exemption(&self, path: &Path) -> Option<Item> {
        let is_in_reach = path.parent().is_some_and(|parent| self.scope.contains(parent));
        let is_trusted =
            self.scope.trusted.contains(path) && !self.lifted.contains(path) && !self.is_in_sealed(path);
        is_trusted
            .then_some(Item::Trusted)
            .or((is_in_reach && self.scope.excluded.contains(path)).then_some(Item::Excluded))
    }

    pub(super) fn end_exemption(&mut self, path: &Path) {
        self.sealed.remove(path);
        self.links.remove(path);
        self.scope.trusted.remove(path);
        if self.scope.excluded.remove(path) {
            self.lapsed.insert(path.to_owned());
            self.unswept.insert(path.to_owned());
        }
    }

    pub(super) fn folder(&mut self, folder: &Folder, evidence: Evidence<'_>) {
        let mut found = self.scope.new_triggers(folder, true);
        found.retain(|trigger| evidence.is_hosts(&folder.path, &trigger.path));
        let has_repository = folder.find(".git").is_some();
        if has_repository || !found.is_empty() {
            self.known.insert(folder.path.clone());
        }
        // The record of a worktree that has gone is anyone's to prune.
        let worktree = read_pointer(&folder.path.join("gitdir"), "")
            .filter(|_| is_git_dir(folder))
            .map(|it| it.canonicalize());
        if matches!(worktree, Some(Err(_))) && folder.find("locked").is_none() {
            return;
        }
        for Trigger { path, kind } in found {
            match kind {
                Kind::Config => self.config(&path, Some(&folder.path), 0),
                Kind::Hooks => self.hooks(&path),
                Kind::Link => self.trust_link(path),
                Kind::GitFile => {
                    self.guard(&path, Sealed::Other);
                    self.scope.named.extend(read_pointer(&path, "gitdir: ").filter(|to| !to.exists()));
                }
                Kind::Backlink if matches!(&worktree, Some(Ok(real)) if !self.scope.contains(real)) => {
                    self.guard(&path, Sealed::Backlink);
                }
                Kind::CommonDir | Kind::Backlink | Kind::Program => _ = self.guard(&path, Sealed::Other),
            }
        }
        // During a push, git resolves a relative path from the git directory.
        if is_git_dir(folder) && self.scope.trusted.contains(&folder.path.join("config")) {
            self.config(&folder.path.join("config"), Some(&folder.path), 0);
        }
        if has_repository {
            self.work_tree(&folder.path, evidence);
        }
    }

    fn is_hosts(&self, path: &Path, evidence: Evidence<'_>) -> bool {
        evidence.is_hosts(path.parent().unwrap_or(path), path)
            || !self.scope.contains(path)
            || self.scope.trusted.contains(path)
    }

    /// Guards what git reads for a work tree, as far as that is the host's.
    fn work_tree(&mut self, top: &Path, evidence: Evidence<'_>) {
        let dot_git = top.join(".git");
        let is_plain = || dot_git.symlink_metadata().is_ok_and(|found| found.is_dir());
        let Some(git_dir) = git_dir_of(top).filter(|_| is_plain() || self.is_hosts(&dot_git, evidence))
        else {
            return;
        };
        let common = read_pointer(&git_dir.join("commondir"), "").and_then(|it| it.canonicalize().ok());
        let common = common.unwrap_or_else(|| git_dir.clone());
        if !self.is_hosts(&common.join("config"), evidence) {
            return;
        }
        // A missing file is left to the sweep, which lets a new one stay if it is harmless.
        for file in [common.join("config"), git_dir.join("config.worktree")] {
            if file.exists() && self.is_hosts(&file, evidence) {
                self.config(&file, Some(top), 0);
            }
        }
        if !self.scope.contains(&common) {
            self.hooks(&common.join("hooks"));
        }
        self.scope.hooks_paths.clone().iter().for_each(|hooks| self.hooks(&top.join(hooks)));
    }

    /// Git runs programs from the top of the `work_tree`. The user's own config has none in particular.
    fn config(&mut self, file: &Path, work_tree: Option<&Path>, depth: usize) {
        let is_optional = depth == 0 && work_tree.is_some() && file.symlink_metadata().is_err();
        if is_optional
            || depth > MAX_INCLUDE_DEPTH
            || !self.read.insert((file.to_owned(), work_tree.map(Path::to_owned)))
        {
            return;
        }
        self.guard(file, Sealed::Config);
        for entry in read_config(file).iter().filter(|entry| !is_harmless(entry)) {
            let located = |path: &Path| {
                Some(work_tree.unwrap_or(Path::new("")).join(from_home(path))).filter(|it| it.is_absolute())
            };
            if let Some(included) = include_path(entry, file) {
                self.config(&included, work_tree, depth + 1);
            } else if entry.key == b"core.hookspath" && entry.path() != Path::new("") {
                // Husky's hooks only pass on to the scripts in the folder above.
                let hooks = entry
                    .path()
                    .parent()
                    .filter(|_| entry.path().ends_with(".husky/_"))
                    .unwrap_or(entry.path());
                match located(hooks) {
                    Some(hooks) => self.hooks(&hooks),
                    None => _ = self.scope.hooks_paths.insert(hooks.to_owned()),
                }
            } else if entry.parts().0 != b"alias" {
                // A filter, a monitor, a pager or a helper may be a script of the project's.
                let words =
                    entry.value.iter().flat_map(|value| value.split(|byte| b" \t!\"'".contains(byte)));
                let paths =
                    words.filter(|word| word.contains(&b'/')).filter_map(|word| located(c_path(word)));
                paths.filter(|path| path.is_file()).for_each(|script| _ = self.guard(&script, Sealed::Other));
            }
        }
    }

    fn hooks(&mut self, folder: &Path) {
        let is_work_tree = |real: PathBuf| self.scope.roots.contains(&real) || real.join(".git").exists();
        if folder.canonicalize().is_ok_and(is_work_tree) {
            return HOOKS.iter().for_each(|name| _ = self.guard(&folder.join(name), Sealed::Other));
        }
        if self.guard(folder, Sealed::Other) {
            let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().take(1000);
            let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
            links.for_each(|link| _ = self.guard(&link.path(), Sealed::Other));
        }
    }

    pub(super) fn trust_link(&mut self, link: PathBuf) {
        if self.scope.contains(&link) && !self.lifted.contains(&link) {
            self.scope.trusted.insert(link.clone());
            self.links.insert(link);
        }
    }

    /// Seals the target of a path, or has the sweep check that nothing appears there. False if a grant lifts the guard.
    pub(super) fn guard(&mut self, path: &Path, kind: Sealed) -> bool {
        let (mut wanted, mut hops, mut names) = (path.to_owned(), 0..40, Vec::new());
        let (Traced { real, links }, rest) = loop {
            let Some(existing) = wanted.ancestors().find(|above| above.symlink_metadata().is_ok()) else {
                return true;
            };
            let rest = wanted.strip_prefix(existing).unwrap_or(Path::new("")).to_owned();
            match (
                trace(existing),
                existing.read_link(),
                existing.parent().and_then(|it| it.canonicalize().ok()),
            ) {
                (Ok(traced), ..) => break (traced, rest),
                // A link that leads nowhere yet.
                (Err(_), Ok(target), Some(folder)) if hops.next().is_some() => {
                    names.push(wanted.clone());
                    self.trust_link(folder.join(existing.file_name().unwrap_or_default()));
                    wanted = folder.join(target).iter().chain(&rest).collect();
                }
                _ => return true,
            }
        };
        let (real, is_there) = (real.iter().chain(&rest).collect::<PathBuf>(), rest == Path::new(""));
        let names_it = |link: &Link| link.real == real && self.lifted.contains(&link.path);
        if self.lifted.contains(&real) || links.iter().any(names_it) {
            self.scope.trusted.insert(real);
            return false;
        }
        // Once the host has removed a link, the guest could put a file of its own under any name that led here.
        let through =
            |link: &Link| Some(link.path.iter().chain(real.strip_prefix(&link.real).ok()?).collect());
        names.extend(links.iter().filter_map(through).chain(links.first().map(|_| wanted)));
        names.retain(|name| {
            self.scope.contains(name) && !self.scope.roots.contains(name) && !self.is_in_sealed(name)
        });
        self.scope.named.extend(names);
        links.into_iter().for_each(|link| self.trust_link(link.path));
        if self.scope.contains(&real) && !self.scope.roots.contains(&real) {
            self.scope.named.insert(real.clone());
            if is_there {
                self.scope.trusted.insert(real.clone());
                self.sealed.entry(real).or_insert(kind);
            }
        }
        true
    }

    /// A sealed file could be written through another hard link. That is rare enough to take a second walk.
    fn seal_other_names(&mut self) {
        let inside = |path: &PathBuf| {
            std::fs::read_dir(path).into_iter().flatten().flatten().take(1000).map(|it| it.path())
        };
        let files = self.sealed.keys().flat_map(|path| inside(path).chain([path.clone()]));
        let found = files.filter_map(|path| path.symlink_metadata().ok());
        let shared: HashSet<_> =
            found.filter(|it| it.is_file() && it.nlink() > 1).map(|it| (it.dev(), it.ino())).collect();
        if shared.is_empty() {
            return;
        }
        self.scope.clone().walk_all(MOST_FOLDERS, |folder| {
            let device = folder.path.metadata().map_or(0, |found| found.dev());
            let names = folder.entries.iter().filter(|entry| shared.contains(&(device, entry.inode)));
            names.for_each(|entry| _ = self.guard(&folder.path.join(&entry.name), Sealed::Other));
        });
    }
}
