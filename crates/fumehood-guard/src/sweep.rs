//! Renames the triggers that a guest has added, so that nothing runs them and nothing is lost.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{self, Mode, OFlags};

use crate::config::{self, Entry};
use crate::harmless::is_harmless;
use crate::triggers::{Kind, Trigger, read_pointer};
use crate::walk::{self, Folder, Reach, Unlocked};
use crate::{Gitlinks, Scope};

pub(crate) const SUFFIX: &str = ".quarantined";
/// A guest that may fill 32G can make about this many.
const MOST_FOLDERS: usize = 8 << 20;
/// More than the known repositories can have.
const MOST_LEFT: usize = 1 << 20;
const MOST_WARNINGS: usize = 20;
/// The most that the kernel's coarse clock, which gives file times, runs behind.
pub const TICK: Duration = Duration::from_millis(10);

/// Device, inode and birth time. These tell one file from the next, even if the inode's number is used again.
pub type Identity = (u64, u64, Option<SystemTime>);

/// That of a file.
pub fn identity(found: &Metadata) -> Identity {
    (found.dev(), found.ino(), found.created().ok())
}

/// What a sweep of the known repositories saw. While the guest stays idle, it tells the host's new triggers from those
/// that the guest left.
#[derive(Debug, Clone)]
pub struct Swept {
    folders: BTreeSet<PathBuf>,
    /// The guest's triggers in those, which may stay as they are.
    left: BTreeSet<PathBuf>,
    /// The known folders that did not exist, and the named paths that held nothing but the host's own.
    vacant: BTreeSet<PathBuf>,
    /// When it ended.
    pub at: SystemTime,
}

impl Swept {
    /// Whether a trigger has appeared since. `place` is its folder, or the named path that it lies at or on the way to.
    pub fn lacked(&self, place: &Path, trigger: &Path) -> bool {
        (self.folders.contains(place) && !self.left.contains(trigger)) || self.precedes(place, trigger)
    }

    /// Whether a file or folder was made since.
    pub fn precedes(&self, place: &Path, path: &Path) -> bool {
        // The clock of files runs behind, so it alone would miss what was made at once.
        let since = if self.vacant.contains(place) { self.at - TICK } else { self.at };
        path.symlink_metadata().and_then(|found| found.created()).is_ok_and(|born| born > since)
    }
}

impl Scope {
    /// Sweeps the known repositories, which is quick. Also returns warnings.
    ///
    /// If another user's rights are in the way, `with_more_rights` may sweep them again, and give its warnings.
    pub fn sweep_known(
        &self,
        known: &BTreeSet<PathBuf>,
        gitlinks: &mut Gitlinks,
        with_more_rights: impl FnOnce() -> Option<Vec<String>>,
    ) -> (Swept, Vec<String>) {
        let (mut sweep, mut folders) = (Sweep::new(self), BTreeSet::new());
        let was_denied = self.walk_known(known, gitlinks, |folder| {
            folders.insert(folder.path.clone());
            sweep.folder(folder);
        });
        let left = std::mem::take(&mut sweep.left);
        let (mut warnings, denials) = sweep.finish();
        let retried = (was_denied || !denials.is_empty()).then(with_more_rights).flatten();
        warnings.extend(retried.unwrap_or(denials));
        let is_absent = |path: &Path| walk::open(path, OFlags::PATH).err() == Some(rustix::io::Errno::NOENT);
        let is_trusted = |path: &Path| {
            self.trusted.contains(path) || path.canonicalize().is_ok_and(|real| self.trusted.contains(&real))
        };
        let unseen = known.difference(&folders).chain(&self.named);
        let vacant = unseen.filter(|path| is_trusted(path) || is_absent(path)).cloned().collect();
        (Swept { folders, left, vacant, at: SystemTime::now() }, warnings)
    }

    /// Sweeps every folder. Returns warnings, and whether the walk got everywhere.
    pub fn sweep_all(&self) -> (Vec<String>, Reach) {
        let mut sweep = Sweep::new(self);
        let reach = self.walk_all(MOST_FOLDERS, |folder| sweep.folder(folder));
        let mut warnings = <[_; 2]>::from(sweep.finish()).concat();
        if reach >= Reach::TooMany {
            warnings.push(
                "Not every folder of the workspace could be checked, so do not run git or an editor in it."
                    .into(),
            );
        }
        (warnings, reach)
    }
}

struct Sweep<'a> {
    scope: &'a Scope,
    /// The repositories that new pointers have led to.
    followed: BTreeSet<PathBuf>,
    left: BTreeSet<PathBuf>,
    warnings: Vec<String>,
    /// The warnings about what we lack the rights to rename.
    denials: Vec<String>,
    count: usize,
}

impl<'a> Sweep<'a> {
    fn new(scope: &'a Scope) -> Self {
        let (followed, left, warnings, denials, count) = Default::default();
        Self { scope, followed, left, warnings, denials, count }
    }

    fn finish(mut self) -> (Vec<String>, Vec<String>) {
        self.scope.named.iter().for_each(|path| self.named(path));
        if let more @ 1.. = self.count - self.warnings.len() {
            self.warnings.push(format!("{more} more such files were renamed to end in {SUFFIX}."));
        }
        (self.warnings, self.denials)
    }

    fn folder(&mut self, folder: &Folder) {
        for Trigger { path, kind } in self.scope.new_triggers(folder, false) {
            match kind {
                _ if self.scope.is_hosts(&path) => {}
                Kind::Config => self.config(&path),
                Kind::Program if self.is_copy(&folder.path, &path) => {}
                Kind::Hooks if has_only_samples(&path) => {}
                Kind::GitFile if self.follow(&path, "gitdir: ", |_| true) => {}
                // Git makes one only in `worktrees/NAME`, to name the repository around that.
                Kind::CommonDir
                    if self.follow(&path, "", |to| folder.path.parent() == Some(&to.join("worktrees"))) => {}
                Kind::Backlink => self.backlink(&path),
                _ => self.set_aside(&path),
            }
            if self.left.len() < MOST_LEFT && path.symlink_metadata().is_ok() {
                self.left.insert(path);
            }
        }
        if folder.find(".git").is_some() {
            self.scope.hooks_paths.iter().for_each(|hooks| self.named(&folder.path.join(hooks)));
        }
    }

    /// Whether a file has the name and the bytes of a trusted one, as it does in a new worktree or clone of the host's.
    fn is_copy(&self, folder: &Path, path: &Path) -> bool {
        let read = |path: &Path| walk::read(path, config::MAX_SIZE).ok();
        let is_alone = path.symlink_metadata().is_ok_and(|found| found.nlink() == 1);
        let name = path.strip_prefix(folder).unwrap_or(path);
        let mut namesakes = self.scope.trusted.iter().filter(|it| it.ends_with(name));
        is_alone && read(path).is_some_and(|text| namesakes.any(|it| read(it).as_ref() == Some(&text)))
    }

    /// Whether a pointer may stay, because it leads to a folder that is swept too, or as yet to none.
    fn follow(&mut self, pointer: &Path, prefix: &str, fits: impl Fn(&Path) -> bool) -> bool {
        let Some(found) = pointer.symlink_metadata().ok().filter(|it| it.is_file() && it.nlink() == 1) else {
            return false;
        };
        // Git writes these in place, so one may be caught while it is empty.
        if found.len() == 0 {
            return true;
        }
        // With a link on the way, a later guest could aim it elsewhere though the pointer is read-only by then.
        let target = read_pointer(pointer, prefix)
            .filter(|to| walk::open(to, OFlags::PATH).err() != Some(rustix::io::Errno::LOOP));
        let Some(target) = target.map(|to| normalized(&to)).filter(|to| self.scope.contains(to) && fits(to))
        else {
            return false;
        };
        if self.followed.len() < 256 && !self.followed.contains(&target) {
            match Folder::read(target.clone(), &mut Unlocked::default()) {
                Err(rustix::io::Errno::ACCESS) => return false,
                read => {
                    self.followed.insert(target);
                    read.iter().for_each(|folder| self.folder(folder));
                }
            }
        }
        true
    }

    /// The guest's `/tmp` and home can be written, and may lie right around the workspace.
    fn backlink(&mut self, path: &Path) {
        let link =
            read_pointer(path, "").filter(|link| !link.exists() && !self.scope.contains(&normalized(link)));
        if let Some(folder) = link.as_deref().and_then(Path::parent).filter(|_| self.count < MOST_WARNINGS) {
            self.count += 1;
            let folder = folder.display();
            self.warnings.push(format!(
                "The worktree {folder} lies outside the workspace, and goes with the sandbox."
            ));
        }
    }

    /// A new config keeps its harmless keys, so that the repository goes on working.
    fn config(&mut self, path: &Path) {
        let is_alone = path.symlink_metadata().is_ok_and(|found| found.nlink() == 1);
        let parsed = walk::read(path, config::MAX_SIZE).map(|text| config::parse(&text)).unwrap_or_default();
        let folder = path.parent().unwrap_or(path);
        let may_stay = |entry: &&Entry| {
            // Each submodule has one. Any other could have the host's git check files out over its own.
            let is_own_work_tree = || {
                let work_tree = folder.join(entry.path());
                let is_plain = walk::open(&work_tree, OFlags::PATH).is_ok()
                    && self.scope.contains(&normalized(&work_tree));
                is_plain && !normalized(&work_tree).iter().any(|step| step == ".git")
            };
            is_harmless(entry) || (entry.key == b"core.worktree" && is_own_work_tree())
        };
        let (kept, dropped): (Vec<_>, Vec<_>) = parsed.entries.iter().partition(may_stay);
        // Through a second name, a later guest could write it though it is read-only by then.
        if parsed.is_valid && dropped.is_empty() && is_alone {
            return;
        }
        let why =
            dropped.first().map_or("could not be checked".into(), |entry| format!("sets {}", entry.name()));
        let outcome =
            set_aside(path).and_then(|aside| create_beside(path, &config::render(kept)).map(|()| aside));
        self.report(path, &format!("{why}, and only its harmless keys were left in place"), outcome);
    }

    /// Sets aside what has appeared at a path that the host's config names, or a new link on the way there.
    fn named(&mut self, path: &Path) {
        let path = normalized(path);
        let is_link = |step: &&Path| {
            step.is_symlink() && self.scope.contains(step) && !self.scope.trusted.contains(*step)
        };
        let link = path.ancestors().filter(is_link).last().map(Path::to_owned);
        let found = link.or_else(|| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)));
        let is_new = |found: &PathBuf| {
            found.symlink_metadata().is_ok()
                && self.scope.contains(found)
                && !self.scope.roots.contains(found)
                && !self.scope.trusted.contains(found)
                && !self.scope.is_hosts(found)
        };
        found.filter(is_new).inspect(|found| self.set_aside(found));
    }

    fn set_aside(&mut self, path: &Path) {
        self.report(path, "could make git, an editor or an agent run a command on the host", set_aside(path));
    }

    fn report(&mut self, path: &Path, why: &str, outcome: io::Result<PathBuf>) {
        let shown = path.display();
        let warning = match outcome {
            Ok(aside) => format!(
                "{shown} is new and {why}. It was set aside as {}; --write {shown} allows it.",
                aside.file_name().unwrap_or_default().display()
            ),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return,
            Err(error) => {
                let warning =
                    format!("{shown} is new and {why}. Remove it: it could not be set aside ({error}).");
                if error.kind() == io::ErrorKind::PermissionDenied {
                    return self.denials.extend((self.denials.len() < MOST_WARNINGS).then_some(warning));
                }
                warning
            }
        };
        self.count += 1;
        self.warnings.extend((self.count <= MOST_WARNINGS).then_some(warning));
    }
}

/// `git init` copies samples into a new folder of hooks, and runs none of them.
fn has_only_samples(hooks: &Path) -> bool {
    let is_sample =
        |entry: &walk::Entry| entry.name.as_encoded_bytes().ends_with(b".sample") && entry.kind.is_file();
    Folder::read(hooks.to_owned(), &mut Unlocked::default())
        .is_ok_and(|folder| folder.entries.iter().all(is_sample))
}

/// Without `.` and `..`, which is right only for a path that has no link in it.
fn normalized(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut so_far, step| {
        if step == Component::ParentDir {
            _ = so_far.pop()
        } else {
            so_far.push(step)
        }
        so_far
    })
}

/// Renames a file or folder in place, and returns its new path.
pub fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let mut unlocked = Unlocked::default();
    let folder = unlocked.open(parent, Mode::RWXU)?;
    let with = |middle: &str| OsString::from_iter([name, middle.as_ref(), SUFFIX.as_ref()]);
    let is_free = |aside: &OsString| parent.join(aside).symlink_metadata().is_err();
    let unique = || with(&format!(".{:x}", UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()));
    let aside = Some(with("")).filter(is_free).unwrap_or_else(unique);
    fs::renameat(&folder, name, &folder, &aside)?;
    Ok(parent.join(aside))
}

/// Makes a new file that belongs to its folder's owner, who under root is not us.
pub fn create_beside(path: &Path, text: &[u8]) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let mut unlocked = Unlocked::default();
    let folder = File::from(unlocked.open(parent, Mode::RWXU)?);
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let (mut file, owner) =
        (File::from(fs::openat(&folder, name, flags, Mode::from_raw_mode(0o644))?), folder.metadata()?);
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
    }
    file.write_all(text)
}
