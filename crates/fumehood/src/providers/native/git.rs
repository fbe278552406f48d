//! The files of a git repository that make the host's own git run a program.

use std::fs;
use std::path::{Path, PathBuf};

use crate::discover::{head, trace};
use crate::{Error, Result};

/// `commondir` redirects to another folder's config and hooks.
const TRIGGERS: [&str; 4] = ["config", "hooks", "config.worktree", "commondir"];
/// A bound on the walk through submodules and worktrees, which an earlier guest may have planted.
const MOST_FOLDERS: usize = 1000;

/// What to make read-only so that commits still work in `folder`, a checkout or a repository itself.
/// Also the repository that a linked worktree or submodule points to.
pub(super) fn survey(folder: &Path) -> Result<(Vec<PathBuf>, Option<PathBuf>)> {
    let dot_git = folder.join(".git");
    if let Some(text) = head(&dot_git) {
        let linked = text.strip_prefix("gitdir:").map(|target| folder.join(target.trim()));
        let mut sealed = linked.as_deref().map(triggers).transpose()?.unwrap_or_default();
        sealed.push(dot_git);
        return Ok((sealed, linked.and_then(|linked| common_folder(&linked))));
    }
    if dot_git.is_dir() {
        return Ok((triggers(&dot_git)?, trace(&dot_git).ok().map(|traced| traced.real)));
    }
    let is_repository = folder.join("objects").is_dir() && folder.join("config").is_file();
    Ok((if is_repository { triggers(folder)? } else { Vec::new() }, None))
}

/// The `commondir` that a guest could add beside a repository's `config`, to have another one read in its
/// place. Git itself never makes one there.
pub(super) fn redirect_beside(sealed: &Path) -> Option<PathBuf> {
    let folder = trace(sealed.parent().filter(|_| sealed.ends_with("config"))?).ok()?.real;
    Some(folder.join("commondir")).filter(|path| path.symlink_metadata().is_err())
}

fn common_folder(git_dir: &Path) -> Option<PathBuf> {
    let common =
        head(&git_dir.join("commondir")).map_or(git_dir.to_owned(), |text| git_dir.join(text.trim()));
    trace(&common).ok().map(|traced| traced.real).filter(|real| real.join("HEAD").is_file())
}

/// The triggers that exist in a repository, its submodules and its worktrees.
fn triggers(git_dir: &Path) -> Result<Vec<PathBuf>> {
    let subfolders = |folder: PathBuf| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| entry.path())
            .take(MOST_FOLDERS)
    };
    let (mut found, mut folders) = (Vec::new(), vec![git_dir.to_owned()]);
    for _ in 0..MOST_FOLDERS {
        let Some(folder) = folders.pop() else { return Ok(found) };
        // These mark a repository because a guest cannot remove them, as it can `HEAD`.
        if folder == git_dir || ["config", "commondir"].iter().any(|name| folder.join(name).is_file()) {
            found.extend(
                TRIGGERS.iter().map(|name| folder.join(name)).filter(|path| path.symlink_metadata().is_ok()),
            );
            folders.extend(subfolders(folder.join("modules")).chain(subfolders(folder.join("worktrees"))));
        } else {
            // A submodule's name may have slashes.
            folders.extend(subfolders(folder));
        }
    }
    let cause = format!("it has more than {MOST_FOLDERS} submodules and worktrees");
    Err(Error::config(
        format_args!("protect {}", git_dir.display()),
        cause,
        "remove the stale ones from modules/ and worktrees/",
    ))
}
