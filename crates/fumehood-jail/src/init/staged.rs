//! Mounts a staged folder: an overlay with the host's folder beneath, and the guest's changes above.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, CWD, Mode, OFlags};
use rustix::mount::{self, UnmountFlags};
use rustix::process::fchdir;
use rustix::thread::move_into_link_name_space;

use super::mount_point::locate;
use super::root::{Trees, attach, fs_context, mount_flags, new_filesystem};
use super::{HostUser, confine, guards};
use crate::failure::{Context, Result, Stage};
use crate::overlay::DIFF;
use crate::plan::{Access, Node, Plan, Staged};
use crate::protocol::Unreadable;
use crate::sys::SingleThreaded;
use crate::tree::{self, Detail, Omit, Selection};

/// A detached overlay, or the copy that stands for one. `open` gives a detached mount of a folder of the host's.
pub(super) fn overlay(
    root: &OwnedFd,
    Staged { lower, layer, copy, seed, generation }: &Staged,
    mut open: impl FnMut(&Path, Access) -> io::Result<OwnedFd>,
) -> io::Result<OwnedFd> {
    if let Some(copy) = copy {
        return open(copy.as_ref(), Access::Write);
    }
    let (lower, layer) = (open(lower, Access::Read)?, open(layer, Access::Write)?);
    if let Some(seed) = seed {
        let diff =
            |layer: &OwnedFd| fs::openat(layer, DIFF, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let (from, omit) =
            (open(seed.as_ref(), Access::Read)?, Omit::by(Path::new("/"), &|_| Selection::Keep));
        tree::copy(diff(&from)?, diff(&layer)?, Detail::Layer, omit, &mut Unreadable::default())?;
    }
    // A `volatile` overlay leaves its work folder unfit for another.
    let work = format!("work-{generation}");
    fs::mkdirat(&layer, &work, Mode::RWXU)?;

    // An overlay takes only mounts that are attached. No guest runs while these are.
    let holder = new_filesystem(fs_context("tmpfs")?, &[], 0)?;
    attach(&holder, root, Path::new(guards::PINS))?;
    for (tree, name) in [(lower, "lower"), (layer, "layer")] {
        fs::mkdirat(&holder, name, Mode::RWXU)?;
        attach(tree, &holder, Path::new(name))?;
    }
    let mount = || {
        let context = fs_context("overlay")?;
        ["userxattr", "volatile"].iter().try_for_each(|flag| mount::fsconfig_set_flag(&context, *flag))?;
        let (upper, work) = (format!("layer/{DIFF}"), format!("layer/{work}"));
        let folders = [("lowerdir", "lower"), ("upperdir", &upper), ("workdir", &work)];
        new_filesystem(context, &folders, mount_flags(Access::Write))
    };
    let overlay = inside(&holder, mount);
    unmount(&holder)?;
    Ok(overlay?)
}

fn inside<T>(folder: impl AsFd, act: impl FnOnce() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
    let before = fs::openat(CWD, ".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let outcome = fchdir(folder).and_then(|()| act());
    fchdir(before).and(outcome)
}

fn unmount(top: &OwnedFd) -> rustix::io::Result<()> {
    inside(top, || mount::unmount(".", UnmountFlags::DETACH))
}

/// Enters a sandbox in which nothing runs, and mounts anew its staged folders and all that lies in them, which is what
/// `plan` has. `fds` are what [`Request::Namespaces`](crate::protocol::Request::Namespaces) gives.
pub(crate) fn remount(
    process: SingleThreaded,
    fds: &[OwnedFd],
    user: HostUser,
    plan: &Plan,
    mut trees: Trees,
) -> Result<()> {
    let [users, mounts, root] = fds else {
        return Err(io::ErrorKind::InvalidInput).step("enter the sandbox");
    };
    let mut enter = || {
        if user == HostUser::Unprivileged {
            rustix::thread::set_thread_groups(&[])?;
        }
        move_into_link_name_space(users.as_fd(), None)?;
        // The host's folders can be cloned only in a namespace that we own, and only before we leave it.
        process.unshare(libc::CLONE_NEWNS)?;
        trees.open_all(plan)?;
        move_into_link_name_space(mounts.as_fd(), None)?;
        io::Result::Ok(confine::take_ids(plan.user())?)
    };
    enter().step("enter the sandbox")?;
    for (index, entry) in plan.root.iter().enumerate() {
        let mut mount = || {
            let path = entry.path.strip_prefix("/").map_err(io::Error::other)?;
            let tree = match &entry.node {
                Node::Staged(staged) => {
                    unmount(&locate(root, path)?)?;
                    overlay(root, staged, |source, access| trees.take(index, source, access))?
                }
                Node::Host { source, access } => trees.take(index, source, *access)?,
                _ => return guards::mount_again(root, entry),
            };
            let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
            Ok(attach(tree, locate(root, &Path::new(".").join(parent))?, Path::new(name))?)
        };
        mount().at(Stage::Other, format_args!("mount {:?} again", entry.path))?;
    }
    Ok(())
}
