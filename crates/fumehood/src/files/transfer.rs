//! Copies files and folders between the host and the sandbox, without holding them in memory.

use std::io;
use std::path::{Component, Path, PathBuf};

use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::host::{Found, HostFolder};
use super::{FileKind, create, locate, make_folders, not_regular, walk};
use crate::core::Core;
use crate::{Error, Result};

/// A guest can make a file of any length for nothing, and the copy would take real space.
const MAX_DOWNLOAD: u64 = 16 << 30;

/// What an upload or a download copied.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// How many regular files.
    pub files: u64,
    /// Their length in all.
    pub bytes: u64,
    /// What was left out, relative to the folder: FIFOs, sockets and devices, and in a download the links
    /// that would lead out of the copy.
    pub skipped: Vec<PathBuf>,
}

impl Transfer {
    async fn copy(
        &mut self,
        from: impl AsyncRead + Unpin,
        length: u64,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut from = BufReader::with_capacity(length.clamp(1, 1 << 20) as usize, from.take(length));
        self.bytes += tokio::io::copy_buf(&mut from, &mut to).await?;
        self.files += 1;
        to.shutdown().await
    }
}

/// `root` itself for an empty `relative`, where `join` would add a slash.
fn beneath(root: &Path, relative: &Path) -> PathBuf {
    root.iter().chain(relative).collect()
}

/// Opens the folder that holds `path`, and gives its name there.
fn split(path: &Path) -> io::Result<(HostFolder, PathBuf)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok((HostFolder::open(parent)?, name.into()))
}

pub(crate) async fn upload(core: &Core, host_path: &Path, path: &Path) -> Result<Transfer> {
    let (files, root) = locate(core, path);
    let opened = host_path.canonicalize().and_then(|real| split(&real));
    let (host, name) = opened.map_err(|error| Error::file("upload", host_path, error))?;
    let (mut transfer, mut pending) = (Transfer::default(), vec![PathBuf::new()]);
    // A workspace may be uploaded into itself, so what the copy adds must not be walked in turn.
    let mut listed = Vec::new();
    while let Some(relative) = pending.pop() {
        let found = host.find(&beneath(&name, &relative));
        match found.map_err(|error| Error::file("upload", &beneath(host_path, &relative), error))? {
            Found::Folder(names) => pending.extend(names.iter().map(|name| relative.join(name))),
            Found::Other if relative.as_os_str().is_empty() => {
                return Err(Error::file("upload", host_path, not_regular()));
            }
            _ => {}
        }
        listed.push(relative);
    }
    for relative in listed {
        let to = beneath(&root, &relative);
        let copied = async {
            match host.find(&beneath(&name, &relative))? {
                Found::Folder(_) => make_folders(files, &to).await,
                Found::File(file, mode) => {
                    let metadata = file.metadata()?;
                    let is_itself =
                        core.facts.host_workspace.join(to.strip_prefix(&core.facts.workspace).unwrap_or(&to));
                    if !core.facts.workspace_is_apart && is_same_file(&metadata, &is_itself) {
                        return Ok(());
                    }
                    transfer
                        .copy(File::from_std(file), metadata.len(), create(files, &to, Some(mode)).await?)
                        .await
                }
                Found::Link(target) => {
                    if files.stat(&to, false).await.is_ok_and(|info| info.kind == FileKind::Symlink) {
                        files.unlink(&to).await?;
                    }
                    files.symlink(&to, &target).await
                }
                Found::Other => {
                    transfer.skipped.push(relative.clone());
                    Ok(())
                }
            }
        };
        copied.await.map_err(|error| Error::file("upload to", &beneath(path, &relative), error))?;
    }
    Ok(transfer)
}

/// Copying a file of the workspace onto itself would empty it.
fn is_same_file(source: &std::fs::Metadata, destination: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let is_same = |other: std::fs::Metadata| (other.dev(), other.ino()) == (source.dev(), source.ino());
    destination.metadata().is_ok_and(is_same)
}

pub(crate) async fn download(core: &Core, path: &Path, host_path: &Path) -> Result<Transfer> {
    let (files, root) = locate(core, path);
    let listed = async {
        let top = files.stat(&root, true).await?;
        let inner = match top.kind {
            FileKind::Dir => walk(files, &root).await?,
            FileKind::File => Vec::new(),
            _ => return Err(not_regular()),
        };
        let entries: Vec<_> = [(PathBuf::new(), top)].into_iter().chain(inner).collect();
        if entries.iter().fold(0u64, |sum, (_, info)| sum.saturating_add(info.size)) > MAX_DOWNLOAD {
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is larger than 16G"));
        }
        Ok(entries)
    };
    let entries = listed.await.map_err(|error| Error::file("download", path, error))?;
    let opened = std::path::absolute(host_path).and_then(|full| {
        full.parent().map(std::fs::create_dir_all).transpose()?;
        split(&full)
    });
    let (host, name) = opened.map_err(|error| Error::file("download to", host_path, error))?;

    let mut transfer = Transfer::default();
    for (relative, info) in entries {
        let to = beneath(&name, &relative);
        let written = match (info.kind, info.target) {
            (FileKind::Dir, _) => host.make_folder(&to),
            (FileKind::Symlink, Some(target)) if stays_inside(&relative, &target) => {
                host.make_link(&to, &target)
            }
            (FileKind::File, _) => {
                let opened = files.open(&beneath(&root, &relative)).await;
                let (reader, _) =
                    opened.map_err(|error| Error::file("download", &beneath(path, &relative), error))?;
                let copied = async {
                    let (file, draft) = host.draft(&to, info.mode)?;
                    transfer.copy(reader, info.size, File::from_std(file)).await?;
                    draft.keep()
                };
                copied.await
            }
            _ => {
                transfer.skipped.push(relative);
                continue;
            }
        };
        written.map_err(|error| Error::file("download to", &beneath(host_path, &relative), error))?;
    }
    Ok(transfer)
}

/// Whether a link at `link` cannot lead out of the copied folder. `..` may only come first: after a name
/// it would go up from wherever another link had led.
fn stays_inside(link: &Path, target: &Path) -> bool {
    let steps: Vec<_> = target.components().filter(|step| *step != Component::CurDir).collect();
    let ups = steps.iter().take_while(|step| **step == Component::ParentDir).count();
    ups < link.components().count() && steps[ups..].iter().all(|step| matches!(step, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use super::stays_inside;

    #[test]
    fn only_links_that_cannot_leave_the_copy_are_kept() {
        let kept = |link: &str, target: &str| stays_inside(link.as_ref(), target.as_ref());
        assert!(kept("a", "b/c") && kept("a/b", "../c") && kept("a", "."));
        assert!(
            !kept("a", "/etc/passwd")
                && !kept("a", "../c")
                && !kept("a/b", "../../c")
                && !kept("a", "b/../c")
        );
    }
}
