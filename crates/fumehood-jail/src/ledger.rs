//! What each live sandbox has made on the host, written down before it is made.
//!
//! The owner holds a lock on its record. Whoever finds that the owner is gone (its launcher, or the
//! next program to start a sandbox) removes what the record lists. A record is a series of entries,
//! each a kind byte, a path and a NUL, and is only ever appended to.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::{cgroup, tree};

/// What an entry says of its path.
#[derive(Debug, Clone, Copy)]
#[repr(u8)]
pub enum Item {
    /// A folder to remove with its contents.
    Folder = b'f',
    /// The same, but only once init has gone.
    Anchor = b'a',
    /// A cgroup to remove.
    Cgroup = b'c',
    /// A folder, listed before, to leave after all.
    Keep = b'k',
}

/// The record of one live sandbox.
#[derive(Debug)]
pub struct Record {
    path: PathBuf,
    _lock: File,
}

impl Record {
    /// Makes and locks a new record.
    pub fn create(path: PathBuf) -> io::Result<Self> {
        loop {
            let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
            file.lock()?;
            // A sweep may have taken the empty file for an abandoned one.
            if file.metadata()?.nlink() > 0 {
                return Ok(Self { path, _lock: file });
            }
        }
    }

    /// Where the record lies.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Adds an entry to the record at `record`.
pub fn note(record: &Path, item: Item, path: &Path) -> io::Result<()> {
    let entry = [&[item as u8], path.as_os_str().as_bytes(), b"\0"].concat();
    OpenOptions::new().append(true).open(record)?.write_all(&entry)
}

/// Removes all that a record lists, and then the record. After an error the record stays, for a later sweep.
pub fn settle(record: &Path) -> io::Result<()> {
    remove_listed(record, true)
}

/// Removes the folders that a record lists, for a sandbox whose init must stay a while.
pub fn remove_folders(record: &Path) -> io::Result<()> {
    remove_listed(record, false)
}

fn remove_listed(record: &Path, all: bool) -> io::Result<()> {
    let bytes = match fs::read(record) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    let listed = |item: Item| {
        // An entry that was cut short names a parent of what was meant, so only whole ones count.
        let whole = bytes.split_inclusive(|&byte| byte == 0).filter_map(|entry| entry.strip_suffix(b"\0"));
        whole.filter_map(move |entry| entry.strip_prefix(&[item as u8])).map(OsStr::from_bytes).map(Path::new)
    };
    let cgroups = listed(Item::Cgroup).filter(|_| all).map(cgroup::remove);
    let doomed = listed(Item::Folder).filter(|folder| !listed(Item::Keep).any(|kept| kept == *folder));
    let outcomes: Vec<_> =
        cgroups.chain(doomed.chain(listed(Item::Anchor).filter(|_| all)).map(tree::remove)).collect();
    outcomes.into_iter().collect::<io::Result<()>>()?;
    if all { fs::remove_file(record) } else { Ok(()) }
}

/// Settles every record in `folder` whose owner is gone. One that cannot be settled is left for next time.
pub fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if let Ok(file) = File::open(entry.path())
            && file.try_lock().is_ok()
        {
            settle(&entry.path()).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed_folder(base: &Path, record: &Record, name: &str) -> PathBuf {
        let folder = base.join(name);
        note(record.path(), Item::Folder, &folder).unwrap();
        fs::create_dir(&folder).unwrap();
        folder
    }

    #[test]
    fn a_sweep_removes_only_what_a_dead_owner_did_not_keep() {
        let (live, base) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let record = Record::create(live.path().join("id")).unwrap();
        let (doomed, kept) =
            (listed_folder(base.path(), &record, "a"), listed_folder(base.path(), &record, "b"));
        note(record.path(), Item::Keep, &kept).unwrap();

        sweep(live.path());
        assert!(doomed.exists());

        drop(record);
        sweep(live.path());
        assert!(!doomed.exists() && kept.exists() && !live.path().join("id").exists());
    }

    #[test]
    fn an_entry_cut_short_removes_nothing() {
        let (live, base) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(live.path().join("id"), format!("f{}", base.path().display())).unwrap();
        sweep(live.path());
        assert!(base.path().exists());
    }
}
