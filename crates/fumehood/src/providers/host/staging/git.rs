//! What a path means in git's own folder, as gitrepository-layout(5) has it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use fumehood_guard::{MAX_INDEX, c_path, git_dir_of, read_index, walk};
use ring::digest::{Context, SHA256};

use super::scan::open_hosts;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    /// The host may need any of these whatever the guest thinks, so they are only ever added.
    Object,
    Reference,
    Index,
    /// What a command leaves for the next one.
    Message,
    /// It belongs to a process of the guest's.
    Lock,
    Other,
}

/// The repository's folder that a path lies in or is. `folders` are the staged ones.
pub(super) fn folder_of<'a>(path: &'a Path, folders: &[PathBuf]) -> Option<&'a Path> {
    let within = path.ancestors().take_while(|it| Some(*it) != folders.first().map(AsRef::as_ref));
    let is_apart = |it: &Path| folders.iter().skip(1).any(|folder| folder == it);
    let mut around = within.filter(|it| folders.iter().any(|folder| it.starts_with(folder)));
    around.find(|it| it.ends_with(".git") || is_apart(it))
}

/// What a path is, if it lies in git's own folder. The `repositories` of submodules and worktrees lie in there too.
pub(super) fn part_of(path: &Path, folders: &[PathBuf], repositories: &BTreeSet<PathBuf>) -> Option<Part> {
    let outer = folder_of(path, folders)?;
    let mut above = path.ancestors().skip(1).take_while(|it| it.starts_with(outer));
    let inner = path.strip_prefix(above.find(|it| repositories.contains(*it)).unwrap_or(outer)).ok()?;
    Some(match inner.to_str() {
        _ if inner.extension().is_some_and(|it| it == "lock") => Part::Lock,
        _ if inner.starts_with("objects") => Part::Object,
        _ if inner.starts_with("refs") => Part::Reference,
        Some("index") => Part::Index,
        Some("COMMIT_EDITMSG" | "FETCH_HEAD" | "ORIG_HEAD") => Part::Message,
        _ => Part::Other,
    })
}

/// The object of each reference in a `packed-refs`.
pub(super) fn packed_references(file: io::Result<File>) -> BTreeMap<PathBuf, Vec<u8>> {
    let text = file.and_then(|it| walk::read_open(&it, MAX_INDEX)).unwrap_or_default();
    let split = |line: &[u8]| {
        memchr::memchr(b' ', line).map(|at| (c_path(&line[at + 1..]).to_owned(), line[..at].to_owned()))
    };
    let is_plain = |name: &Path| {
        name.starts_with("refs") && name.components().all(|it| matches!(it, Component::Normal(_)))
    };
    text.split(|&byte| byte == b'\n').filter_map(split).filter(|(name, _)| is_plain(name)).collect()
}

/// The index of a work tree.
pub(super) fn index_of(work_tree: &Path) -> Option<PathBuf> {
    git_dir_of(work_tree).map(|folder| folder.join("index"))
}

/// A digest that stays the same when git only refreshes the index.
pub(super) fn index_digest(file: io::Result<File>) -> Option<String> {
    let (bytes, mut digest) = (walk::read_open(&file.ok()?, MAX_INDEX).ok()?, Context::new(&SHA256));
    let is_whole = read_index(&bytes, |entry| {
        let parts = [&entry.mode.to_be_bytes(), entry.identity, entry.path.as_os_str().as_bytes(), b"\0"];
        parts.into_iter().for_each(|part| digest.update(part));
    });
    is_whole.then(|| hex::encode(digest.finish()))
}

/// The references in each of the host's `packed-refs` that has been read.
#[derive(Default)]
pub(super) struct Packed(BTreeMap<PathBuf, BTreeMap<PathBuf, Vec<u8>>>);

impl Packed {
    /// Whether the host has a reference in a `packed-refs` that `is_new`. Then it may have moved it, with no file to show.
    pub(super) fn newly_has(&mut self, reference: &Path, is_new: impl Fn(&Path) -> bool) -> bool {
        let Some(folder) = reference
            .ancestors()
            .filter(|it| it.ends_with("refs"))
            .find_map(|it| it.parent().filter(|it| it.join("HEAD").exists()))
        else {
            return false;
        };
        let (file, name) = (folder.join("packed-refs"), reference.strip_prefix(folder).unwrap_or(reference));
        let read = |file: &PathBuf| packed_references(open_hosts(file));
        is_new(&file) && self.0.entry(file).or_insert_with_key(read).contains_key(name)
    }
}
