//! Finds what the `hide` setting covers now: its paths, and whatever its patterns match.

use std::path::{Component, Path, PathBuf};

use fumehood_guard::walk::{Reach, walk};
use glob::{MatchOptions, Pattern};

use super::triggers::MOST_FOLDERS;
use crate::values::{Error, Result};

#[derive(Debug, Clone, Default)]
pub(crate) struct Hidden {
    /// Absolute, and not resolved, since the host may change a link on the way.
    pub(crate) paths: Vec<PathBuf>,
    patterns: Vec<Rooted>,
    /// The granted files and folders, in which patterns are matched.
    pub(crate) grants: Vec<PathBuf>,
    /// Those of them that are staged.
    pub(crate) staged: Vec<PathBuf>,
    /// Those of which a fork has a copy, in which the host's changes do not show.
    copied: Vec<PathBuf>,
}

/// A pattern, and the real folder before its first wildcard.
#[derive(Debug, Clone)]
struct Rooted {
    base: PathBuf,
    rest: Pattern,
    /// How many components a match has, unless it may have any number.
    depth: Option<usize>,
}

fn has_wildcard(step: Component<'_>) -> bool {
    step.as_os_str().as_encoded_bytes().iter().any(|byte| b"*?[".contains(byte))
}

impl Hidden {
    /// Whether an entry is a pattern. One that is also the name of a file, such as `[id].tsx`, hides that file too.
    pub(crate) fn is_pattern(entry: &Path) -> bool {
        entry.components().any(has_wildcard)
    }

    /// As in `.gitignore`, a pattern with no slash matches at any depth.
    pub(crate) fn add_pattern(&mut self, workspace: &Path, entry: &Path) -> Result<()> {
        let split = entry.components().position(has_wildcard).unwrap_or_default();
        let (base, rest): (PathBuf, PathBuf) =
            (entry.components().take(split).collect(), entry.components().skip(split).collect());
        let rest = if entry.components().count() == 1 { Path::new("**").join(rest) } else { rest };
        let base = workspace.join(base);
        let depth = (!rest.iter().any(|step| step == "**")).then(|| rest.iter().count());
        match Pattern::new(&rest.to_string_lossy()) {
            Ok(rest) => self.patterns.push(Rooted { base: base.canonicalize().unwrap_or(base), rest, depth }),
            Err(_) if workspace.join(entry).exists() => {}
            Err(error) => {
                let hint = "write a pattern such as *.pem or secrets/**/*.json";
                return Err(Error::config(format_args!("hide {}", entry.display()), error.msg, hint));
            }
        }
        Ok(())
    }

    pub(super) fn has_patterns(&self) -> bool {
        !self.patterns.is_empty()
    }

    fn matches(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        self.patterns.iter().any(|Rooted { base, rest, .. }| {
            path.strip_prefix(base).is_ok_and(|inner| {
                inner != Path::new("") && rest.matches_with(&inner.to_string_lossy(), options)
            })
        })
    }

    pub(super) fn may_hold_a_match(&self, folder: &Path) -> bool {
        self.patterns.iter().any(|Rooted { base, depth, .. }| match folder.strip_prefix(base) {
            Ok(inner) => depth.is_none_or(|depth| inner.iter().count() < depth),
            Err(_) => base.starts_with(folder),
        })
    }

    /// Without what concerns only the `copied` grants, and with the `real` paths that are hidden by now.
    pub(super) fn for_fork(&self, copied: Vec<PathBuf>, real: Vec<PathBuf>) -> Self {
        let mut fork = Self { copied, ..self.clone() };
        fork.paths = self.paths.iter().chain(&real).filter(|path| !fork.is_copied(path)).cloned().collect();
        fork.grants.iter().all(|grant| fork.copied.contains(grant)).then(|| fork.patterns.clear());
        fork
    }

    pub(super) fn is_copied(&self, path: &Path) -> bool {
        let innermost = self.grants.iter().filter(|grant| path.starts_with(grant)).max();
        innermost.is_some_and(|grant| self.copied.contains(grant))
    }

    /// Whether a mount at `path` covers part of a grant that shows the host's files, and no whole grant.
    pub(super) fn can_cover(&self, path: &Path) -> bool {
        self.grants.iter().any(|grant| path.starts_with(grant))
            && !self.grants.iter().any(|grant| grant.starts_with(path))
            && !self.is_copied(path)
    }

    /// What the patterns match at and beneath `tops`. `visit` is called for each folder before that is read.
    pub(crate) fn scan(&self, tops: &[PathBuf], mut visit: impl FnMut(&Path)) -> Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        // Says whether to look inside.
        let mut examine = |path: PathBuf, is_folder: bool| {
            if self.matches(&path) {
                // A guest may have made the link, so only a target that is a granted file is hidden.
                let real = path
                    .canonicalize()
                    .ok()
                    .filter(|real| *real == path || (real.is_file() && self.can_cover(real)));
                found.extend(real);
                return false;
            }
            is_folder && self.may_hold_a_match(&path) && !self.is_copied(&path) && (visit(&path), true).1
        };
        let mut reach = Reach::Whole;
        for top in tops.iter().filter(|_| self.has_patterns()) {
            if examine(top.clone(), top.symlink_metadata().is_ok_and(|found| found.is_dir())) {
                reach = reach.max(walk(top, MOST_FOLDERS, |folder| {
                    folder
                        .entries
                        .retain(|entry| examine(folder.path.join(&entry.name), entry.kind.is_dir()));
                }));
            }
        }
        if reach >= Reach::TooMany {
            let hint = "start the pattern with the folder that holds its files, as in secrets/*.pem";
            return Err(Error::config("match the patterns of hide", "not every folder could be read", hint));
        }
        Ok(found)
    }
}
