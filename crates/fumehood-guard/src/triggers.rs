//! Tells the triggers in one folder, as gitrepository-layout(5) and `unasked.txt` describe them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use glob::Pattern;
use rustix::fs::FileType;

use crate::walk::{self, Folder, Unlocked};

/// Packages bring their authors' editor settings along. Nobody opens an editor there, and a guard would keep
/// the package manager from replacing them.
const PACKAGE_FOLDERS: [&str; 2] = ["node_modules", "site-packages"];

/// Each line of the list: its first component, and its second if it has one.
static UNASKED: LazyLock<Vec<(&str, Option<Pattern>)>> = LazyLock::new(|| {
    let lines = include_str!("unasked.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let split =
        |line: &'static str| line.split_once('/').map_or((line, None), |(a, b)| (a, Pattern::new(b).ok()));
    lines.map(split).collect()
});

/// What a trigger is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A config file of git's.
    Config,
    /// A repository's own folder of hooks.
    Hooks,
    /// A `.git` file, which names the repository.
    GitFile,
    /// A `commondir` file, which names the folder whose config and hooks are used.
    CommonDir,
    /// A `gitdir` file, by which a repository names a linked worktree.
    Backlink,
    /// A symbolic link in place of a folder that has triggers, and files that are none.
    Link,
    /// Anything else that is run, or that holds commands.
    Program,
}

/// A file or folder that the host runs, or takes commands from, without being asked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Trigger {
    /// Where it lies. Only the last component may be a link.
    pub path: PathBuf,
    /// What it is.
    pub kind: Kind,
}

/// Whether git takes a folder for a repository, or would with its `HEAD` back, which any guest can remove.
pub fn is_git_dir(folder: &Folder) -> bool {
    let has = |name| folder.find(name).is_some();
    folder.path.ends_with(".git")
        || (has("objects") && has("refs") && (has("HEAD") || has("config")))
        || (has("commondir") && (has("HEAD") || has("gitdir")))
}

/// The path in a `.git`, `commondir` or `gitdir` file, after `prefix`. It is taken from that file's folder.
pub fn read_pointer(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = walk::read(&file.canonicalize().ok()?, 8 << 10).ok()?;
    let end = text.iter().rposition(|byte| !b"\r\n".contains(byte))?;
    Some(file.parent()?.join(c_path(text[..=end].strip_prefix(prefix.as_bytes())?)))
}

/// Bytes from a file of git's as a path. Git ends it at a NUL, as the kernel does.
pub fn c_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default()))
}

/// The real path of what a work tree's `.git` is or names.
pub fn git_dir_of(work_tree: &Path) -> Option<PathBuf> {
    let dot_git = work_tree.join(".git");
    let named = if dot_git.metadata().ok()?.is_dir() { dot_git } else { read_pointer(&dot_git, "gitdir: ")? };
    named.canonicalize().ok()
}

/// The folder in which a file at `path` may be a trigger, or lie in one, going by its name alone.
pub(crate) fn folder_by_name(path: &Path) -> Option<&Path> {
    let is_listed =
        |step: &&Path| step.file_name().is_some_and(|name| UNASKED.iter().any(|line| name == line.0));
    path.ancestors().take(3).find(is_listed)?.parent()
}

/// The triggers in a folder. A [`Kind::Link`] is looked behind only if `follows` it.
pub fn in_folder(folder: &Folder, follows: impl Fn(&Path) -> bool) -> Vec<Trigger> {
    let mut found = Vec::new();
    let mut add = |path: PathBuf, kind| found.push(Trigger { path, kind });
    if is_git_dir(folder) {
        let parts = [
            ("config", Kind::Config),
            ("config.worktree", Kind::Config),
            ("hooks", Kind::Hooks),
            ("commondir", Kind::CommonDir),
            ("gitdir", Kind::Backlink),
        ];
        for (name, kind) in parts.into_iter().filter(|(name, _)| folder.find(name).is_some()) {
            add(folder.path.join(name), kind);
        }
    }
    if folder.find(".git").is_some_and(|entry| !entry.kind.is_dir()) {
        let path = folder.path.join(".git");
        add(path.clone(), if path.is_dir() { Kind::Link } else { Kind::GitFile });
    }
    if folder.path.iter().any(|step| PACKAGE_FOLDERS.iter().any(|name| step == *name)) {
        return found;
    }
    for lines in UNASKED.chunk_by(|a, b| a.0 == b.0) {
        let Some(entry) = folder.find(lines[0].0) else { continue };
        let path = folder.path.join(&entry.name);
        let patterns: Vec<_> = lines.iter().filter_map(|line| line.1.as_ref()).collect();
        if patterns.is_empty() {
            add(path, Kind::Program);
            continue;
        }
        if entry.kind == FileType::Symlink {
            add(path.clone(), Kind::Link);
        }
        let real = path.canonicalize().ok().filter(|_| entry.kind.is_dir() || follows(&path));
        let inner = match real.map(|real| Folder::read(real, &mut Unlocked::default())) {
            Some(Ok(inner)) => inner,
            // A file in it can still be opened by its name.
            Some(Err(rustix::io::Errno::ACCESS)) if entry.kind.is_dir() => {
                add(path, Kind::Program);
                continue;
            }
            _ => continue,
        };
        let any_case = glob::MatchOptions { case_sensitive: false, ..glob::MatchOptions::new() };
        for name in inner.entries.iter().filter_map(|entry| entry.name.to_str()) {
            if patterns.iter().any(|it| it.matches_with(name, any_case))
                && !name.ends_with(crate::sweep::SUFFIX)
            {
                add(inner.path.join(name), Kind::Program);
            }
        }
    }
    found
}
