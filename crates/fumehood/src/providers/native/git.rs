//! The files of a git repository that make the host's own git run a program.

use std::fs;
use std::path::{Path, PathBuf};

use crate::discover::{head, trace};

/// `commondir` redirects to another folder's config and hooks.
const TRIGGERS: [&str; 4] = ["config", "hooks", "config.worktree", "commondir"];
/// A bound on the walk through submodules and worktrees, which an earlier guest may have planted.
const MOST_FOLDERS: usize = 200;

/// What to make read-only so that commits still work in `folder`, a checkout or a repository itself.
/// Also the repository that a linked worktree or submodule points to.
pub(super) fn survey(folder: &Path) -> (Vec<PathBuf>, Option<PathBuf>) {
    let dot_git = folder.join(".git");
    if let Some(text) = head(&dot_git) {
        let linked = text.strip_prefix("gitdir:").map(|target| folder.join(target.trim()));
        let mut sealed = linked.as_deref().map(triggers).unwrap_or_default();
        sealed.push(dot_git);
        return (sealed, linked.and_then(|linked| common_folder(&linked)));
    }
    if dot_git.is_dir() {
        return (triggers(&dot_git), trace(&dot_git).ok().map(|traced| traced.real));
    }
    (if folder.join("objects").is_dir() { triggers(folder) } else { Vec::new() }, None)
}

fn common_folder(git_dir: &Path) -> Option<PathBuf> {
    let common =
        head(&git_dir.join("commondir")).map_or(git_dir.to_owned(), |text| git_dir.join(text.trim()));
    trace(&common).ok().map(|traced| traced.real).filter(|real| real.join("HEAD").is_file())
}

/// The triggers that exist in a repository, its submodules and its worktrees.
fn triggers(git_dir: &Path) -> Vec<PathBuf> {
    let subfolders = |folder: PathBuf| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(MOST_FOLDERS);
        entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
    };
    let (mut found, mut folders) = (Vec::new(), std::collections::VecDeque::from([git_dir.to_owned()]));
    for _ in 0..MOST_FOLDERS {
        let Some(folder) = folders.pop_front() else { break };
        if folder == git_dir || folder.join("HEAD").is_file() {
            found.extend(
                TRIGGERS.iter().map(|name| folder.join(name)).filter(|path| path.symlink_metadata().is_ok()),
            );
            folders.extend(subfolders(folder.join("modules")).chain(subfolders(folder.join("worktrees"))));
        } else {
            // A submodule's name may have slashes.
            folders.extend(subfolders(folder));
        }
    }
    found
}
