//! Notices that the host has moved or removed a whole grant. Its mount follows the folder, while guards go by paths.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use fumehood_guard::{identity, walk};
use rustix::fs::OFlags;

use super::STEP;
use crate::values::{Error, Result};

pub(super) struct OpenGrant {
    pub(super) path: PathBuf,
    folder: File,
    /// What the kernel called it at the start.
    name: Option<PathBuf>,
}

pub(super) enum Loss {
    Removed,
    MovedTo(PathBuf),
}

fn name_of(folder: &File) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{}", folder.as_raw_fd())).ok()
}

impl OpenGrant {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let folder =
            File::from(walk::open(path, OFlags::PATH).map_err(|error| Error::provider(STEP, error))?);
        Ok(Self { path: path.to_owned(), name: name_of(&folder), folder })
    }

    pub(super) fn loss(&self) -> Option<Loss> {
        let name = name_of(&self.folder).filter(|name| Some(name) != self.name.as_ref())?;
        let held = self.folder.metadata().ok();
        match name.symlink_metadata().ok().zip(held) {
            Some((found, held)) if identity(&found) == identity(&held) => Some(Loss::MovedTo(name)),
            _ => name.as_os_str().as_encoded_bytes().ends_with(b" (deleted)").then_some(Loss::Removed),
        }
    }
}
