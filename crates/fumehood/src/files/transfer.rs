//! Copies files and folders between the host and the sandbox, without holding them in memory.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::host::{Found, HostFolder};
use super::{FileKind, create, locate, make_folders, not_regular, walk};
use crate::core::Core;
use crate::{Error, Result, discover};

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

/// Resolves a path of the host's, of which the end need not exist. The caller's own links are followed. One
/// that the guest could have made is followed only to where the guest could have gone itself.
fn resolve(core: &Core, path: &Path) -> io::Result<PathBuf> {
    let full = std::path::absolute(path)?;
    let existing = full.ancestors().find(|above| above.symlink_metadata().is_ok()).unwrap_or(&full);
    let (traced, writable) = (discover::trace(existing)?, &core.facts.writable);
    let is_guests = |path: &Path| writable.iter().any(|folder| path.starts_with(folder));
    if let Some(link) = traced.links.iter().find(|link| is_guests(&link.path) && !is_guests(&link.real)) {
        let cause = format!(
            "{} is a link out of a folder that the guest can write; name its target",
            link.path.display()
        );
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause));
    }
    Ok(beneath(&traced.real, full.strip_prefix(existing).unwrap_or(Path::new(""))))
}

pub(crate) async fn upload(core: &Core, host_path: &Path, path: &Path) -> Result<Transfer> {
    let (files, root) = locate(core, path);
    let opened = resolve(core, host_path).and_then(|real| HostFolder::holding(&real, false));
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
                    // Copying a file of the workspace onto itself would empty it.
                    if files
                        .stat(&to, true)
                        .await
                        .is_ok_and(|info| info.identity == (metadata.dev(), metadata.ino()))
                    {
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

pub(crate) async fn download(core: &Core, path: &Path, host_path: &Path) -> Result<Transfer> {
    copy_out(core, path, host_path, false).await
}

/// Copies a workspace that is in memory to the host, as it would have been there: with all its links.
/// One unreadable file must not cost the others, so those are reported last.
pub(crate) async fn save_workspace(core: &Core) -> Result<()> {
    let skipped = copy_out(core, &core.facts.workspace, &core.facts.host_workspace, true).await?.skipped;
    skipped.first().map_or(Ok(()), |first| {
        let cause = format!(
            "{} entries, such as {}, are unreadable or special files",
            skipped.len(),
            first.display()
        );
        Err(Error::provider("keep the whole workspace", cause).with_hint("all the rest was kept"))
    })
}

async fn copy_out(core: &Core, path: &Path, host_path: &Path, is_salvage: bool) -> Result<Transfer> {
    let mut transfer = Transfer::default();
    let (files, root) = locate(core, path);
    let listed = async {
        let top = files.stat(&root, true).await?;
        let inner = match top.kind {
            FileKind::Dir => walk(files, &root, is_salvage.then_some(&mut transfer.skipped)).await?,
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
        let (parent, name) = full.parent().zip(full.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        HostFolder::holding(&resolve(core, parent)?.join(name), true)
    });
    let (host, name) = opened.map_err(|error| Error::file("download to", host_path, error))?;

    for (relative, info) in entries {
        let to = beneath(&name, &relative);
        let written = match (info.kind, info.target) {
            (FileKind::Dir, _) => host.make_folder(&to),
            (FileKind::Symlink, Some(target)) if is_salvage || stays_inside(&relative, &target) => {
                host.make_link(&to, &target)
            }
            (FileKind::File, _) => {
                let opened = files.open(&beneath(&root, &relative)).await;
                if is_salvage && opened.is_err() {
                    transfer.skipped.push(relative);
                    continue;
                }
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
