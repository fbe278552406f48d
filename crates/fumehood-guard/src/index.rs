//! Reads git's index. `git status` runs git again in each of its gitlinks, with that folder's config.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{triggers, walk};

/// The largest index that is read.
pub const MAX_INDEX: u64 = 512 << 20;
const MOST_GITLINKS: usize = 10_000;
const GITLINK: u32 = 0o160_000;

/// A file's inode and change time.
type Stamp = (u64, i64, i64);

/// The gitlinks and the triggers of each index, as of when it was last read.
#[derive(Debug, Default)]
pub struct Gitlinks(HashMap<PathBuf, Index>);

#[derive(Debug, Default)]
struct Index {
    stamp: Stamp,
    links: Vec<PathBuf>,
    folders_with_triggers: BTreeSet<PathBuf>,
}

impl Gitlinks {
    /// Their paths from the top of the work tree.
    pub(crate) fn of(&mut self, git_dir: &Path) -> &[PathBuf] {
        self.read(git_dir).map_or(&[], |index| &index.links)
    }

    /// From the top of the work tree.
    pub fn folders_with_triggers(&mut self, git_dir: &Path) -> impl Iterator<Item = &PathBuf> + use<'_> {
        self.read(git_dir).into_iter().flat_map(|index| &index.folders_with_triggers)
    }

    fn read(&mut self, git_dir: &Path) -> Option<&Index> {
        let path = git_dir.join("index");
        let found = path.metadata().ok()?;
        let (stamp, index) =
            ((found.ino(), found.ctime(), found.ctime_nsec()), self.0.entry(path.clone()).or_default());
        if index.stamp != stamp {
            let bytes = path.canonicalize().and_then(|real| walk::read(&real, MAX_INDEX)).unwrap_or_default();
            *index = Index { stamp, ..Index::default() };
            // Only the config says whether ids are SHA-1 or SHA-256. Read with the wrong length, it yields little.
            for id_length in [20, 32] {
                decode(&bytes, id_length, |entry| {
                    note_gitlink(&entry, &mut index.links);
                    let has_room = index.folders_with_triggers.len() < MOST_GITLINKS;
                    let folder = triggers::folder_by_name(entry.path).filter(|_| has_room);
                    index.folders_with_triggers.extend(folder.map(Path::to_owned));
                });
            }
        }
        Some(index)
    }
}

/// An entry of an index.
pub struct IndexEntry<'a> {
    /// From the top of the work tree.
    pub path: &'a Path,
    /// Its kind and permission bits.
    pub mode: u32,
    /// Its object's id, and its flags. Git changes none of these when it only refreshes the index.
    pub identity: &'a [u8],
}

/// Visits the entries of an index, and says whether all of it made sense.
pub fn read_index(bytes: &[u8], visit: impl FnMut(IndexEntry<'_>)) -> bool {
    // With the wrong length of ids, the flags do not give the length of the path.
    let fits = |&id_length: &usize| {
        let mut fits = true;
        let check = |it: IndexEntry<'_>| {
            let flags = u16::from_be_bytes([it.identity[id_length], it.identity[id_length + 1]]);
            fits &= usize::from(flags & 0xfff) == it.path.as_os_str().len().min(0xfff);
        };
        decode(bytes, id_length, check).is_some() && fits
    };
    [20, 32].into_iter().find(fits).and_then(|id_length| decode(bytes, id_length, visit)).is_some()
}

fn note_gitlink(entry: &IndexEntry<'_>, links: &mut Vec<PathBuf>) {
    if entry.mode & 0o170_000 == GITLINK && !entry.path.as_os_str().is_empty() && links.len() < MOST_GITLINKS
    {
        links.push(entry.path.to_owned());
    }
}

/// Reads versions 2 to 4, as far as they make sense. It passes over a path that is too long to open.
fn decode(bytes: &[u8], id_length: usize, mut visit: impl FnMut(IndexEntry<'_>)) -> Option<()> {
    let number = |bytes: &[u8], at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let (version, count) = (number(bytes.strip_prefix(b"DIRC")?, 0)?, number(bytes, 8)?);
    let (mut rest, mut path) = (bytes.get(12..)?, Vec::new());
    for _ in 0..count {
        let is_extended = rest.get(40 + id_length)? & 0x40 != 0;
        let mut at = 40 + id_length + if is_extended { 4 } else { 2 };
        let identity = rest.get(40..at)?;
        // Version 4 gives how much of the last path to drop, in a varint that adds one for each further byte.
        let mut dropped = if version == 4 { usize::from(rest.get(at)? & 0x7f) } else { path.len() };
        while version == 4 && rest.get(at)? & 0x80 != 0 {
            at += 1;
            dropped = dropped.checked_add(1)?.checked_mul(128)? | usize::from(rest.get(at)? & 0x7f);
        }
        at += usize::from(version == 4);
        let length = rest.get(at..)?.iter().position(|&byte| byte == 0)?;
        path.truncate(path.len().saturating_sub(dropped));
        path.extend(&rest[at..at + length]);
        if path.len() < 4096 {
            visit(IndexEntry {
                path: Path::new(OsStr::from_bytes(&path)),
                mode: number(rest, 24)?,
                identity,
            });
        }
        rest = rest.get(if version == 4 { at + length + 1 } else { (at + length + 8) & !7 }..)?;
    }
    Some(())
}

#[cfg(feature = "_fuzz")]
pub(crate) fn fuzz(input: &[u8]) {
    let mut links = Vec::new();
    decode(input, 20, |entry| note_gitlink(&entry, &mut links));
    read_index(input, |_| ());
    assert!(links.len() <= input.len() / 62);
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn gitlinks_are_found_in_every_version_and_with_either_hash() {
        for (hash, digits, version) in [("sha1", 40, 2), ("sha1", 40, 3), ("sha1", 40, 4), ("sha256", 64, 4)]
        {
            let (folder, id, long) = (tempfile::tempdir().unwrap(), "1".repeat(digits), "f".repeat(200));
            let script = format!(
                "git init -q --object-format={hash}; touch {long} later; git add {long}; [ {version} = 2 ] || git add -N later
                 git update-index --add --cacheinfo 160000,{id},lib/a --cacheinfo 160000,{id},lib/b --index-version {version}"
            );
            assert!(
                Command::new("sh").args(["-ec", &script]).current_dir(&folder).status().unwrap().success()
            );
            assert_eq!(
                Gitlinks::default().of(&folder.path().join(".git")),
                ["lib/a", "lib/b"].map(PathBuf::from)
            );
        }
    }
}
