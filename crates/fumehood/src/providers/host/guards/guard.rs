//! One guard, and what it means when the host has changed the file beneath it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fumehood_guard::{Identity, identity, walk};
use fumehood_jail::plan::Node;
use rustix::fs::OFlags;
use rustix::io::Errno;

/// An editor that saves by removing and creating is done within this time. A later file may be the guest's.
const SAVE_WINDOW: Duration = Duration::from_millis(100);

/// A file's ctime also shows an edit in place. A folder's changes too often to be of use.
pub(super) type Stamp = (Identity, Option<(i64, i64)>);

/// `None` also if a link has come to lie on the way, since a guard is for one real path.
pub(super) fn stamp(path: &Path) -> Option<Stamp> {
    let found = path.symlink_metadata().ok()?;
    let is_real = walk::open(path, OFlags::PATH | OFlags::NOFOLLOW).err() != Some(Errno::LOOP);
    is_real.then(|| (identity(&found), (!found.is_dir()).then(|| (found.ctime(), found.ctime_nsec()))))
}

pub(super) struct Guard {
    pub(super) node: Node,
    /// The file's stamp when its mount was last confirmed.
    pub(super) stamp: Option<Stamp>,
    /// For git's config: the text at that time.
    pub(super) text: Option<Vec<u8>>,
    /// Where it led at first, if it is a link.
    target: Option<PathBuf>,
    missing_since: Option<Instant>,
}

/// What has become of a file that the sweep spares as the host's.
pub(super) enum Event {
    Removed,
    /// It was removed, and is back in time.
    Saved,
    /// What lies at its path from now on may be the guest's, or leads to a file that nothing guards.
    Expired,
}

impl Guard {
    pub(super) fn new(path: &Path, node: Node, is_mounted: bool, text: Option<Vec<u8>>) -> Self {
        let (stamp, target) = (stamp(path).filter(|_| is_mounted), path.read_link().ok());
        Self { node, stamp, text, target, missing_since: None }
    }

    pub(super) fn is_missing(&self) -> bool {
        self.missing_since.is_some()
    }

    /// A file that appears from here on is not the end of an editor's save.
    pub(super) fn end_save_window(&mut self) {
        self.missing_since = self.missing_since.map(|since| since.checked_sub(SAVE_WINDOW).unwrap_or(since));
    }

    /// `now` is the stamp of `path`.
    pub(super) fn observe(&mut self, path: &Path, now: Option<Stamp>) -> Option<Event> {
        let leads_elsewhere = now.is_some() && now != self.stamp && path.read_link().ok() != self.target;
        let event = match self.missing_since {
            _ if leads_elsewhere => Event::Expired,
            Some(since) if since.elapsed() >= SAVE_WINDOW => Event::Expired,
            Some(_) if now.is_some() => Event::Saved,
            None if now.is_none() => Event::Removed,
            _ => return None,
        };
        self.missing_since = matches!(event, Event::Removed).then(Instant::now);
        Some(event)
    }
}
