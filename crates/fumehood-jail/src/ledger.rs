//! What each live sandbox has made on the host, written down before it is made.
//!
//! The owner holds a lock on its record. Whoever finds the owner gone (its launcher, or the next program to start a
//! sandbox) removes what the record lists, and sweeps the folders that the guest could write. A record is an
//! append-only series of entries: a kind byte, a path and a NUL.

use std::collections::BTreeSet;
use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fumehood_guard::Scope;
use fumehood_guard::walk::Reach;

use crate::ids::Ids;
use crate::{cgroup, task};

/// What an entry says of its path.
#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Item {
    /// A folder to remove with its contents.
    Folder = b'f',
    /// The folder of a [`Node::SharedRoot`](crate::plan::Node::SharedRoot), to remove only once init has exited.
    SharedRoot = b'a',
    /// A cgroup to remove.
    Cgroup = b'c',
    /// A [`Self::Folder`] that is not to be removed after all.
    Keep = b'k',
    /// One of [`Scope::roots`].
    Root = b'r',
    /// One of [`Scope::excluded`].
    Excluded = b'x',
    /// One of [`Scope::trusted`].
    Trusted = b't',
    /// A path that is no longer a [`Self::Root`], [`Self::Excluded`] or [`Self::Trusted`].
    Forgotten = b'u',
    /// One of [`Scope::named`].
    Named = b'n',
    /// One of [`Scope::hooks_paths`].
    HooksPath = b'h',
    /// [`Scope::idle`]. In place of a path it has two times, in nanoseconds since the epoch.
    Idle = b'i',
    /// A folder in which an image's users may come to own files. Before its path come a time, in nanoseconds since the
    /// epoch, and the ids of its owner.
    Lent = b'l',
    /// The guest has ended, and the roots have been swept since. The path is empty.
    Swept = b's',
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
            // [`clean_up_abandoned`] may have removed the file before it was locked.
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
    append(record, [(item, path)])
}

/// Appends the scope of the final sweep.
pub fn note_scope(record: &Path, scope: &Scope) -> io::Result<()> {
    // The roots come last, so that a record which was cut short sweeps nothing.
    let lists = [
        (Item::Trusted, &scope.trusted),
        (Item::Excluded, &scope.excluded),
        (Item::HooksPath, &scope.hooks_paths),
        (Item::Named, &scope.named),
        (Item::Root, &scope.roots),
    ];
    append(record, lists.into_iter().flat_map(|(item, paths)| paths.iter().map(move |path| (item, &**path))))
}

/// Has what an image's other users come to own in `folder` given back to its owner, when the sandbox has ended.
pub fn note_lent(record: &Path, folder: &Path) -> io::Result<()> {
    // File times use the coarse clock, which runs up to a tick behind.
    let since = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(Duration::from_millis(20)).as_nanos();
    let owner = folder.metadata()?;
    let mut entry = OsString::from(format!("{since} {} {} ", owner.uid(), owner.gid()));
    entry.push(folder);
    note(record, Item::Lent, entry.as_ref())
}

/// Records [`Scope::idle`].
pub fn note_idle(record: &Path, idle: Range<SystemTime>) -> io::Result<()> {
    let [start, end] =
        [idle.start, idle.end].map(|time| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos());
    note(record, Item::Idle, format!("{start} {end}").as_ref())
}

fn append<'a>(record: &Path, entries: impl IntoIterator<Item = (Item, &'a Path)>) -> io::Result<()> {
    let mut bytes = Vec::new();
    for (item, path) in entries {
        bytes.push(item as u8);
        // Some paths come from a guest's files. One with a NUL would start an entry of the guest's choice.
        bytes.extend(CString::new(path.as_os_str().as_bytes())?.as_bytes_with_nul());
    }
    OpenOptions::new().append(true).open(record)?.write_all(&bytes)
}

/// The entries of a record. A missing record has none.
struct Entries(Vec<u8>);

impl Entries {
    fn read(record: &Path) -> io::Result<Self> {
        match fs::read(record) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self(Vec::new())),
            other => other.map(Self),
        }
    }

    fn all(&self) -> impl Iterator<Item = (u8, &Path)> {
        // A truncated entry would name a parent of the intended path, so only whole entries count.
        let whole = self
            .0
            .split_inclusive(|&byte| byte == 0)
            .filter_map(|entry| entry.strip_suffix(b"\0")?.split_first());
        whole.map(|(kind, path)| (*kind, Path::new(OsStr::from_bytes(path))))
    }

    fn of(&self, item: Item) -> impl Iterator<Item = &Path> {
        self.all().filter(move |(kind, _)| *kind == item as u8).map(|(_, path)| path)
    }

    fn scope(&self) -> Scope {
        let [named, hooks_paths] =
            [Item::Named, Item::HooksPath].map(|item| self.of(item).map(Path::to_owned).collect());
        let [roots, excluded, trusted] = [Item::Root, Item::Excluded, Item::Trusted].map(|item| {
            let mut paths = BTreeSet::new();
            for (kind, path) in self.all() {
                if kind == item as u8 {
                    paths.insert(path.to_owned());
                } else if kind == Item::Forgotten as u8 {
                    paths.remove(path);
                }
            }
            paths
        });
        let time = |text: &str| Some(UNIX_EPOCH + Duration::from_nanos(text.parse().ok()?));
        let times = self.of(Item::Idle).last().and_then(|text| text.to_str()?.split_once(' '));
        let idle = times.and_then(|(start, end)| Some(time(start)?..time(end)?));
        Scope { roots, excluded, trusted, named, hooks_paths, idle }
    }

    /// Each [`Item::Lent`] that is to stay.
    fn lent(&self) -> impl Iterator<Item = (&Path, i128, Ids)> {
        let parsed = self.of(Item::Lent).filter_map(|entry| {
            let mut fields = entry.as_os_str().as_bytes().splitn(4, |&byte| byte == b' ');
            let mut number = || str::from_utf8(fields.next()?).ok()?.parse::<i128>().ok();
            let (since, owner) = (number()?, (number()? as u32, number()? as u32));
            Some((Path::new(OsStr::from_bytes(fields.next()?)), since, owner))
        });
        parsed.filter(|(folder, ..)| !self.folders_to_remove().any(|removed| removed == *folder))
    }

    fn folders_to_remove(&self) -> impl Iterator<Item = &Path> {
        self.of(Item::Folder).filter(|folder| !self.of(Item::Keep).any(|kept| kept == *folder))
    }
}

pub(crate) fn scope(record: &Path) -> io::Result<Scope> {
    Entries::read(record).map(|entries| entries.scope())
}

/// Gives back an ended guest's files and quarantines what it left for the host to run, unless that has been done. Returns
/// warnings.
pub fn sweep_roots(record: &Path) -> io::Result<Vec<String>> {
    let entries = Entries::read(record)?;
    let has_work = entries.of(Item::Root).next().is_some() || entries.lent().next().is_some();
    if !has_work || entries.of(Item::Swept).next().is_some() {
        return Ok(Vec::new());
    }
    let reclaimed =
        Vec::from_iter(entries.lent().map(|(folder, since, owner)| task::reclaim(folder, since, owner)));
    let (warnings, reach) = entries.scope().sweep_all();
    reclaimed.into_iter().collect::<io::Result<()>>()?;
    if reach == Reach::Failed {
        return Err(io::Error::other("a folder of the workspace could not be read"));
    }
    // On a full disk the note may fail, and then the sweep is only repeated.
    note(record, Item::Swept, Path::new("")).ok();
    Ok(warnings)
}

/// Sweeps and removes all that a record lists, and then the record. After an error the record stays, for next time.
pub fn clean_up(record: &Path) -> io::Result<()> {
    let entries = Entries::read(record)?;
    let cgroups = entries.of(Item::Cgroup).map(cgroup::remove);
    let folders = entries.folders_to_remove().chain(entries.of(Item::SharedRoot)).map(task::remove);
    let outcomes: Vec<_> = cgroups.chain(folders).collect();
    sweep_roots(record).and(outcomes.into_iter().collect::<io::Result<()>>())?;
    fs::remove_file(record)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Removes the folders that a record lists, for a sandbox whose init must stay a while.
pub fn remove_folders(record: &Path) -> io::Result<()> {
    Entries::read(record)?.folders_to_remove().map(task::remove).collect::<Vec<_>>().into_iter().collect()
}

/// Cleans up every record in `folder` whose owner is gone. One that fails is left for next time.
pub fn clean_up_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if let Ok(file) = File::open(entry.path())
            && file.try_lock().is_ok()
        {
            clean_up(&entry.path()).ok();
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
    fn a_clean_up_removes_only_what_a_dead_owner_did_not_keep() {
        let (live, base) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let record = Record::create(live.path().join("id")).unwrap();
        let (removed, kept) =
            (listed_folder(base.path(), &record, "a"), listed_folder(base.path(), &record, "b"));
        note(record.path(), Item::Keep, &kept).unwrap();

        clean_up_abandoned(live.path());
        assert!(removed.exists());

        drop(record);
        clean_up_abandoned(live.path());
        assert!(!removed.exists() && kept.exists() && !live.path().join("id").exists());
    }

    #[test]
    fn a_path_cannot_hold_an_entry() {
        let live = tempfile::tempdir().unwrap();
        let record = Record::create(live.path().join("id")).unwrap();
        note(record.path(), Item::Named, Path::new("a\0f/other")).unwrap_err();
        assert_eq!(fs::read(record.path()).unwrap(), b"");
    }

    #[test]
    fn an_entry_cut_short_removes_nothing() {
        let (live, base) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(live.path().join("id"), format!("f{}", base.path().display())).unwrap();
        clean_up_abandoned(live.path());
        assert!(base.path().exists());
    }
}
