//! Builds the guest's root from an empty file system, or on an image. Grants are mounted by descriptor, without following a link.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use super::mount_point::{MountPoints, locate};
use super::{HostUser, guards, staged};
use crate::failure::{Context, Result, Stage};
use crate::plan::{Access, Entry, IMAGE_FOLDER, ImageRoot, Node, Plan};
use crate::protocol::Unreadable;
use crate::tree::{self, Detail, Omit, Selection};
use crate::{overlay, sys};

pub(super) const READ_ONLY: u64 = libc::MOUNT_ATTR_RDONLY;
const NOSUID_NODEV: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;

/// The mount flags that give `access` and no more.
pub(crate) fn mount_flags(access: Access) -> u64 {
    match access {
        Access::System | Access::Read => NOSUID_NODEV | READ_ONLY,
        Access::Write => NOSUID_NODEV,
        // A device can be written on a read-only mount. Its mode and times cannot.
        Access::Device => libc::MOUNT_ATTR_NOSUID | READ_ONLY,
    }
}

const COPY: OpenTreeFlags =
    OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC).union(OpenTreeFlags::AT_RECURSIVE);

/// A detached copy of the mounts at and beneath `path`.
pub(crate) fn clone_tree(base: impl AsFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    mount::open_tree(locate(base, path)?, "", COPY | OpenTreeFlags::AT_EMPTY_PATH)
}

/// Detached mounts of the host's paths, each with the index of the plan's entry that it is for. The launcher opens
/// those that must be idmapped.
#[derive(Default)]
pub(crate) struct Trees(pub(crate) HashMap<(usize, PathBuf), OwnedFd>);

impl Trees {
    pub(crate) fn fds(&self) -> impl Iterator<Item = &OwnedFd> {
        self.0.values()
    }

    /// Opens it, unless that has been done.
    pub(super) fn take(&mut self, index: usize, source: &Path, access: Access) -> io::Result<OwnedFd> {
        self.0.remove(&(index, source.to_owned())).map_or_else(
            || {
                let tree = clone_tree(CWD, source)?;
                sys::set_mount_attributes(tree.as_fd(), mount_flags(access), None, true).map(|()| tree)
            },
            Ok,
        )
    }

    pub(super) fn open_all(&mut self, plan: &Plan) -> io::Result<()> {
        for (index, entry) in plan.root.iter().enumerate() {
            for (source, access) in entry.node.sources() {
                let tree = self.take(index, source, access)?;
                self.0.insert((index, source.to_owned()), tree);
            }
        }
        Ok(())
    }
}

/// Mounts `tree` on `name` in `folder`, even if that is a link.
pub(super) fn attach(tree: impl AsFd, folder: impl AsFd, name: &Path) -> rustix::io::Result<()> {
    mount::move_mount(tree, "", folder, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
}

/// Opens the configuration context of a new file system: fsopen(2).
pub(super) fn fs_context(kind: &str) -> rustix::io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", kind).map(|()| context)
}

pub(super) fn new_filesystem(
    context: OwnedFd,
    options: &[(&str, &str)],
    flags: u64,
) -> rustix::io::Result<OwnedFd> {
    options.iter().try_for_each(|(key, value)| mount::fsconfig_set_string(&context, *key, *value))?;
    mount::fsconfig_create(&context)?;
    mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::from_bits_retain(flags as u32))
}

pub(super) fn is_folder(fd: impl AsFd) -> rustix::io::Result<bool> {
    Ok(FileType::from_raw_mode(fs::fstat(fd)?.st_mode).is_dir())
}

fn is_grant(node: &Node) -> bool {
    matches!(node, Node::Staged(_) | Node::Host { access: Access::Read | Access::Write, .. })
}

/// Whether an entry is a system path or device, and lies beneath no grant or scratch folder.
fn is_bound_first(entry: &Entry, plan: &Plan) -> bool {
    let is_mounted_later = |node: &Node| is_grant(node) || matches!(node, Node::Scratch { .. });
    plan.image.is_none()
        && matches!(entry.node, Node::Host { access: Access::System | Access::Device, .. })
        && !plan.root.iter().any(|other| is_mounted_later(&other.node) && entry.path.starts_with(&other.path))
}

/// Builds the root and pivots into it. Returns what could not be copied from a `parent`.
pub(super) fn build(
    plan: &Plan,
    user: HostUser,
    mut trees: Trees,
    parent: Option<FromParent>,
) -> Result<Unreadable> {
    let setting_up = |entry: &Entry| format!("set up {:?} in the sandbox", entry.path);
    rustix::system::sethostname(plan.hostname.as_bytes()).at(Stage::Namespaces, "set the host name")?;
    rustix::process::umask(Mode::empty());
    let overlay = plan.image.as_ref().map(mount_image).transpose()?;
    let mut root = Root::new(plan.limits.scratch, overlay, user, parent)
        .at(Stage::Namespaces, "mount the sandbox's root")?;
    let (system, others): (Vec<_>, Vec<_>) =
        plan.root.iter().enumerate().partition(|it| is_bound_first(it.1, plan));

    // There are dozens of system entries, so they are bound by path and restricted by one recursive `mount_setattr`. No
    // guest can have changed their sources or targets.
    for access in [Access::System, Access::Device].into_iter().filter(|_| !system.is_empty()) {
        for (_, entry) in &system {
            let source = entry.node.sources().pop().filter(|source| source.1 == access);
            source
                .map(|(source, _)| root.bind(source, &entry.path))
                .transpose()
                .or_else(|error| Err(error).step(setting_up(entry)))?;
        }
        let restricted = sys::set_mount_attributes(root.mount.as_fd(), mount_flags(access), None, true);
        restricted
            .and_then(|()| sys::make_writable(root.mount.as_fd()))
            .step("restrict the system's folders")?;
    }
    guards::prepare(&mut root.mount_points).step("prepare the guards")?;

    let mut unreadable = Unreadable::default();
    for (index, entry) in others {
        let stage = match entry.node {
            Node::Proc => Stage::Proc,
            Node::Staged(_) => Stage::Overlay,
            _ => Stage::Other,
        };
        let open = |source: &Path, access| trees.take(index, source, access);
        root.add(entry, open).or_else(|error| Err(error).at(stage, setting_up(entry)))?;
        if let Some(from_parent) = root.from_parent.as_ref().filter(|it| it.covers(entry)) {
            let copied = from_parent.copy(&root.mount, &entry.path, plan, &mut unreadable);
            copied.step(format_args!("copy {:?}", entry.path))?;
        }
    }
    plan.image.as_ref().map(|_| root.pin_around_grants(plan)).transpose().step("pin the grants")?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    root.enter().step("enter the sandbox's root").map(|()| unreadable)
}

/// The working directory is the store.
fn mount_image(ImageRoot { layers, seed, .. }: &ImageRoot) -> Result<OwnedFd> {
    if let Some(seed) = seed {
        let open = |layer: &String| overlay::open_diff(layer.as_ref(), &layers.ids);
        let omit = Omit::by(Path::new("/"), &|_| Selection::Keep);
        let copy =
            || tree::copy(open(seed)?, open(&layers.upper)?, Detail::Layer, omit, &mut Unreadable::default());
        copy().step("copy the parent's files")?;
    }
    layers.mount().at(Stage::Overlay, "mount the image")
}

/// What the root of a nested sandbox takes from elsewhere.
pub(super) struct FromParent {
    /// The procfs context that the nested init has opened.
    pub(super) proc: OwnedFd,
    /// The parent's root, and the folders to copy from there.
    pub(super) root: OwnedFd,
    pub(super) folders: Vec<PathBuf>,
}

impl FromParent {
    fn covers(&self, entry: &Entry) -> bool {
        entry.node.is_writable() && self.folders.contains(&entry.path)
    }

    /// Runs before anything is mounted in the folder, so that the guards are mounted on the copy.
    fn copy(&self, root: &OwnedFd, top: &Path, plan: &Plan, unreadable: &mut Unreadable) -> io::Result<()> {
        let open = |root: &OwnedFd| {
            let folder = locate(root, top.strip_prefix("/").unwrap_or(top))?;
            fs::openat(folder, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        };
        let mounts =
            plan.root.iter().filter(|entry| entry.node.is_writable() || !entry.node.sources().is_empty());
        let paths: Vec<_> =
            mounts.map(|entry| entry.path.clone()).filter(|path| path.starts_with(top)).collect();
        let filter =
            |path: &Path| if paths.iter().any(|it| it == path) { Selection::Empty } else { Selection::Keep };
        let detail = if plan.image.is_some() { Detail::Owners } else { Detail::Modes };
        tree::copy(open(&self.root)?, open(root)?, detail, Omit::by(top, &filter), unreadable)
    }
}

/// One tmpfs holds the skeleton and every scratch folder, so that one size bounds them all. The root mount ends up
/// read-only, and each scratch folder is a writable bind mount of a part of the tmpfs. On an image, the tmpfs is only
/// `/.fumehood` and `/dev`.
struct Root {
    mount: OwnedFd,
    /// The mounts of the tmpfs that end up read-only.
    skeleton: Vec<OwnedFd>,
    is_image: bool,
    mount_points: MountPoints,
    user: HostUser,
    shared_root: Option<OwnedFd>,
    from_parent: Option<FromParent>,
}

impl Root {
    fn new(
        size: u64,
        overlay: Option<OwnedFd>,
        user: HostUser,
        from_parent: Option<FromParent>,
    ) -> io::Result<Self> {
        // An empty file takes no block, so inodes need a bound of their own.
        let (inodes, size) = ((size / 4096 + 256).to_string(), size.to_string());
        let options = &[("size", &*size), ("nr_inodes", &inodes), ("mode", "755")];
        let tmpfs = new_filesystem(fs_context("tmpfs")?, options, NOSUID_NODEV)?;
        let (is_image, mount) = (overlay.is_some(), overlay.map_or_else(|| tmpfs.try_clone(), Ok)?);
        // Stacked on the host's root. Absolute paths still resolve to the host's until `enter`.
        attach(&mount, CWD, Path::new("/"))?;
        rustix::process::fchdir(&mount)?;
        let (mut mount_points, mut skeleton) = (MountPoints::new(mount.try_clone()?)?, Vec::new());
        if is_image {
            // Init finds its own files by these paths. A guest's root can rename no mount point.
            let (own, devices) = (Path::new(".fumehood"), Path::new("dev"));
            mount_points.adopt(&tmpfs)?;
            attach(&tmpfs, &mount, own)?;
            fs::mkdirat(&tmpfs, devices, Mode::from_raw_mode(0o755))?;
            let part = clone_tree(&tmpfs, devices)?;
            attach(&part, &mount, devices)?;
            skeleton.push(part);
        }
        skeleton.push(tmpfs);
        Ok(Self { mount, skeleton, is_image, mount_points, user, shared_root: None, from_parent })
    }

    /// A guard is found by its path, so the guest must not be able to move the folders of an image that lead to a grant.
    fn pin_around_grants(&self, plan: &Plan) -> io::Result<()> {
        let grants =
            Vec::from_iter(plan.root.iter().filter(|it| is_grant(&it.node)).map(|entry| &*entry.path));
        let above = grants.iter().flat_map(|path| path.ancestors()).filter(|path| path.parent().is_some());
        let in_image =
            BTreeSet::from_iter(above.filter(|path| !grants.iter().any(|grant| path.starts_with(grant))));
        in_image
            .into_iter()
            .try_for_each(|path| guards::mount(&self.mount, &Entry { path: path.into(), node: Node::Pin }))
    }

    fn bind(&mut self, source: &Path, path: &Path) -> io::Result<()> {
        let path = path.strip_prefix("/").map_err(io::Error::other)?;
        self.mount_points.point(path)?.ensure(source.metadata()?.is_dir())?;
        Ok(mount::mount_bind_recursive(source, path)?)
    }

    fn add(
        &mut self,
        entry: &Entry,
        mut open: impl FnMut(&Path, Access) -> io::Result<OwnedFd>,
    ) -> io::Result<()> {
        let path = entry.path.strip_prefix("/").map_err(io::Error::other)?;
        let is_there = || (self.from_parent.is_some() || self.is_image) && locate(&self.mount, path).is_ok();
        let tree = match &entry.node {
            Node::File(_) | Node::Script(_) | Node::Link(_) if is_there() => return Ok(()),
            Node::SharedRoot(source) => {
                self.shared_root = Some(open(source, Access::Read)?);
                return Ok(());
            }
            Node::File(text) => {
                return self.mount_points.point(path)?.create_file(0o644)?.write_all(text.as_bytes());
            }
            Node::Script(text) => return self.mount_points.point(path)?.create_file(0o755)?.write_all(text),
            Node::Link(target) => {
                self.is_image.then(|| self.mount_points.clear(path, false)).transpose()?;
                let point = self.mount_points.point(path)?;
                return Ok(fs::symlinkat(target, point.own_folder()?, point.name)?);
            }
            Node::Host { source, access } => open(source, *access)?,
            Node::Staged(folders) => staged::overlay(&self.mount, folders, open)?,
            Node::Scratch { mode } => {
                let point = self.mount_points.point(path)?;
                fs::mkdirat(point.own_folder()?, point.name, Mode::from_raw_mode(*mode))?;
                clone_tree(&self.mount, path)?
            }
            Node::Proc => {
                // Files such as `/proc/sys` check only for user id 0, which this guest has on the host.
                let guard = if self.user == HostUser::RootWithoutRights { READ_ONLY } else { 0 };
                let context = self
                    .from_parent
                    .as_ref()
                    .map_or_else(|| Ok(fs_context("proc")?), |it| it.proc.try_clone())?;
                new_filesystem(context, &[], NOSUID_NODEV | libc::MOUNT_ATTR_NOEXEC | guard)?
            }
            Node::Terminals => {
                // The machine's pool of terminals is shared, and 4096 by default.
                let options = [("ptmxmode", "0666"), ("mode", "0620"), ("max", "128")];
                let flags = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NOEXEC;
                new_filesystem(fs_context("devpts")?, &options, flags)?
            }
            Node::Pin | Node::Seal | Node::SealAs(_) | Node::SealAround | Node::Hide => {
                let is_fork = self.from_parent.as_ref().is_some_and(|it| !it.folders.is_empty());
                return if is_fork { guards::mount_again } else { guards::mount }(&self.mount, entry);
            }
        };
        let wants_folder = is_folder(&tree)?;
        self.is_image.then(|| self.mount_points.clear(path, wants_folder)).transpose()?;
        let point = self.mount_points.point(path)?;
        point.ensure(wants_folder)?;
        Ok(attach(&tree, point.folder, point.name)?)
    }

    fn enter(self) -> io::Result<()> {
        self.skeleton
            .iter()
            .try_for_each(|it| sys::set_mount_attributes(it.as_fd(), READ_ONLY, None, false))?;
        if let Some(shared_root) = &self.shared_root {
            // Any mount point would do, since the old root is about to be unmounted.
            attach(shared_root, CWD, Path::new("/dev"))?;
            if self.is_image {
                attach(&self.mount, shared_root, Path::new(IMAGE_FOLDER))?;
            } else {
                for entry in std::fs::read_dir(".")? {
                    let entry = entry?;
                    if !entry.file_type()?.is_symlink() {
                        let name = PathBuf::from(entry.file_name());
                        attach(clone_tree(&self.mount, &name)?, shared_root, &name)?;
                    }
                }
                mount::unmount(".", UnmountFlags::DETACH)?;
            }
            rustix::process::fchdir(shared_root)?;
        }
        // `pivot_root(".", ".")` stacks the old root on the new one, from where it is then unmounted.
        rustix::process::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        rustix::process::chdir("/")?;
        // `/..` resolves to whatever is still stacked on the root.
        let [top, above] = [fs::stat("/")?, fs::stat("/..")?].map(|it| (it.st_dev, it.st_ino));
        (top == above).then_some(()).ok_or_else(|| io::Error::other("the host's root is still mounted"))
    }
}
