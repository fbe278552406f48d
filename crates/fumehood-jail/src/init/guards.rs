//! Mounts the guards that lie over the grants: pins, seals and hidden paths.
//!
//! The kernel drops a mount when a process outside its namespace removes or replaces the file beneath. Init may not
//! mount by then, so a child of the launcher enters the running sandbox and mounts the guard again.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, Mode, OFlags, StatVfsMountFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::thread::move_into_link_name_space;

use super::mount_point::{MountPoints, locate};
use super::root::{READ_ONLY, attach, clone_tree, fs_context, is_folder, new_filesystem};
use super::{HostUser, confine};
use crate::failure::{Context, Result};
use crate::plan::{Entry, Node};
use crate::protocol::Restored;
use crate::sys;

const EMPTY_FILE: &str = ".fumehood/empty";
const EMPTY_FOLDER: &str = ".fumehood/empty.d";
/// Where the mounts that hold pins are stacked. An empty folder always lies on top, so no guest can reach them.
/// Each has a root of our own: the host could remove a folder of its own, and all the stack above would go with it.
pub(super) const PINS: &str = ".fumehood/pins/stack";
/// A bind of this holds one pin, on the mount point of its kind.
const HOLDER: &str = ".fumehood/pins/holder";

fn empty_path(is_folder: bool) -> &'static Path {
    Path::new(if is_folder { EMPTY_FOLDER } else { EMPTY_FILE })
}

fn point_for(is_folder: bool) -> &'static Path {
    Path::new(if is_folder { "folder" } else { "file" })
}

/// Makes the files and folders that guards mount, while the root is still writable.
pub(super) fn prepare(mount_points: &mut MountPoints) -> rustix::io::Result<()> {
    mount_points.point(Path::new(EMPTY_FILE))?.ensure(false)?;
    mount_points.point(Path::new(EMPTY_FOLDER))?.ensure(true)?;
    for is_folder in [false, true] {
        mount_points.point(&Path::new(HOLDER).join(point_for(is_folder)))?.ensure(is_folder)?;
    }
    let stack = mount_points.point(Path::new(PINS))?;
    stack.ensure(true)?;
    fs::chmodat(stack.folder, ".", Mode::empty(), AtFlags::empty())
}

/// How often a guard is tried while the host keeps replacing what lies at its path.
const TRIES: usize = 8;
/// What a lookup gives once the host has removed a path, or has put a file or a link in place of a folder on the way.
const GONE: [Errno; 3] = [Errno::NOENT, Errno::NOTDIR, Errno::LOOP];

/// Mounts one guard of a new sandbox, unless there is nothing at its path. A link on the way was planted since the survey.
pub(super) fn mount(root: &OwnedFd, entry: &Entry) -> io::Result<()> {
    at_path(root, entry, &[Errno::NOENT], |target| cover(root, entry, target)).map(drop)
}

/// Mounts one guard of an earlier plan, unless its path has gone. The owner finds where that leads now.
pub(super) fn mount_again(root: &OwnedFd, entry: &Entry) -> io::Result<()> {
    at_path(root, entry, &GONE, |target| cover(root, entry, target)).map(drop)
}

/// Acts on the file at a guard's path, or gives `None` if its lookup fails in an `expected` way.
fn at_path<T>(
    root: &OwnedFd,
    entry: &Entry,
    expected: &[Errno],
    act: impl Fn(&OwnedFd) -> io::Result<T>,
) -> io::Result<Option<T>> {
    let mut retries = 1..TRIES;
    loop {
        let target = match locate(root, entry.path.strip_prefix("/").map_err(io::Error::other)?) {
            Err(error) if expected.contains(&error) => return Ok(None),
            found => found?,
        };
        let has_gone = |error: &io::Error| Errno::from_io_error(error).is_some_and(|it| GONE.contains(&it));
        match act(&target) {
            Err(error) if has_gone(&error) && retries.next().is_some() => {}
            outcome => return outcome.map(Some),
        }
    }
}

fn cover(root: &OwnedFd, entry: &Entry, target: &OwnedFd) -> io::Result<()> {
    let path = entry.path.strip_prefix("/").map_err(io::Error::other)?;
    let (parent, name) = path.parent().zip(path.file_name().map(Path::new)).ok_or(Errno::INVAL)?;
    let parent = &Path::new(".").join(parent);
    let read_only = |base: &OwnedFd, path: &Path, recursive| {
        let tree = clone_tree(base, path)?;
        sys::set_mount_attributes(tree.as_fd(), READ_ONLY, None, recursive).map(|()| tree)
    };
    let empty = |is_folder| read_only(root, empty_path(is_folder), true);
    let stack = |holder: OwnedFd| {
        attach(&holder, root, Path::new(PINS))?;
        attach(empty(true)?, root, Path::new(PINS))?;
        io::Result::Ok(holder)
    };
    let tree = match &entry.node {
        // The kernel refuses to rename or remove a mount point of any mount in the namespace. The pin is mounted on a
        // second bind of the path, so that renames across the first do not fail with EXDEV.
        Node::Pin => {
            let (holder, is_folder) = (stack(read_only(root, Path::new(HOLDER), true)?)?, is_folder(target)?);
            attach(read_only(root, path, true)?, &holder, point_for(is_folder))?;
            return Ok(attach(empty(is_folder)?, &holder, point_for(is_folder))?);
        }
        Node::Seal => read_only(root, path, true)?,
        // The root is read-only by the time that a guard is mounted again, so the text gets a file system of its own.
        Node::SealAs(text) => {
            let holder = stack(new_filesystem(fs_context("tmpfs")?, &[], 0)?)?;
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
            File::from(fs::openat(&holder, name, flags, Mode::from_raw_mode(0o444))?)
                .write_all(text.as_bytes())?;
            read_only(&holder, name, false)?
        }
        Node::SealAround => read_only(root, path, false)?,
        _ => empty(is_folder(target)?)?,
    };
    Ok(attach(tree, locate(root, parent)?, name)?)
}

/// A mount moves with its file, so the one at a path may be another guard's.
fn is_in_place(root: &OwnedFd, node: &Node, target: &OwnedFd) -> io::Result<bool> {
    let attributes = fs::statx(target, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?.stx_attributes;
    let inode = |file: &OwnedFd| fs::fstat(file).map(|found| (found.st_dev, found.st_ino));
    Ok(match node {
        _ if !attributes.contains(StatxAttributes::MOUNT_ROOT) => false,
        Node::Pin => true,
        Node::Hide => inode(target)? == inode(&locate(root, empty_path(is_folder(target)?))?)?,
        _ => fs::fstatvfs(target)?.f_flag.contains(StatVfsMountFlags::RDONLY),
    })
}

/// Enters a running sandbox and mounts the guards that are missing.
/// `fds` are what [`Request::Namespaces`](crate::protocol::Request::Namespaces) gives.
pub(crate) fn restore(fds: &[OwnedFd], user: HostUser, entries: &[Entry]) -> Result<Vec<Restored>> {
    let (root, namespaces) = fds.split_last().ok_or(Errno::INVAL).step("enter the sandbox")?;
    let enter = || {
        if user == HostUser::Unprivileged {
            rustix::thread::set_thread_groups(&[])?;
        }
        namespaces.iter().try_for_each(|namespace| move_into_link_name_space(namespace.as_fd(), None))?;
        // The sandbox's user made that file.
        let made = fs::fstat(locate(root, Path::new(EMPTY_FILE))?)?;
        confine::take_ids((made.st_uid, made.st_gid))
    };
    enter().step("enter the sandbox")?;
    let restore = |entry: &Entry| {
        let outcome = at_path(root, entry, &GONE, |target| match is_in_place(root, &entry.node, target)? {
            true => Ok(Restored::InPlace),
            false => cover(root, entry, target).map(|()| Restored::Mounted),
        });
        outcome.map(|it| it.unwrap_or(Restored::Gone))
    };
    entries.iter().map(|entry| restore(entry).step(format_args!("guard {:?}", entry.path))).collect()
}
