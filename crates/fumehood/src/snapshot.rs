//! A sandbox's files, stored until they are deleted.
//!
//! A snapshot is one file, `snapshots/ID` in the state directory: the line `fumehood snapshot 1`, a line of
//! JSON, and the archive that `fumehood-jail` describes. It gets its name only once it is whole and on disk.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::core::Core;
use crate::{Error, Result, state};

const FOLDER: &str = "snapshots";
const MAGIC: &str = "fumehood snapshot ";
const VERSION: &str = "1";
const MAX_HEADER: u64 = 64 << 10;

/// The files of a sandbox at one moment: its workspace and, where they are its own, its home, `/tmp` and the packages
/// that the guest installed. It holds no variable, process or setting.
///
/// [`SandboxConfigBuilder::snapshot`](crate::SandboxConfigBuilder::snapshot) starts a sandbox from one.
#[derive(Debug, Clone)]
pub struct Snapshot {
    id: String,
    path: PathBuf,
    size: u64,
    header: Header,
    warnings: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Header {
    /// Milliseconds since the epoch.
    created: u64,
    sandbox: String,
    provider: String,
    parts: Vec<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

impl Snapshot {
    /// Every snapshot in the state directory that this version can read, oldest first.
    pub fn list() -> Result<Vec<Self>> {
        let folder = state::folder(FOLDER)?;
        let entries = fs::read_dir(&folder).map_err(|error| state::unusable(&folder, error))?;
        let mut found: Vec<_> =
            entries.flatten().filter_map(|entry| Self::find(entry.file_name().to_str()?).ok()).collect();
        found.sort_by(|a, b| (a.header.created, &a.id).cmp(&(b.header.created, &b.id)));
        Ok(found)
    }

    /// The snapshot with this id.
    pub fn find(id: &str) -> Result<Self> {
        Self::open(id).map(|(snapshot, _)| snapshot)
    }

    /// Also gives the file, positioned at the archive.
    pub(crate) fn open(id: &str) -> Result<(Self, File)> {
        let refuse = |cause: &dyn std::fmt::Display, hint| {
            Error::config(format_args!("open the snapshot {id:?}"), cause, hint)
        };
        let missing = || refuse(&"there is none with that id", "`fumehood snapshot --list` lists them");
        let is_id = id.strip_prefix("snap-").is_some_and(crate::core::is_id);
        let path = is_id.then(|| state::folder(FOLDER)).ok_or_else(missing)??.join(id);
        let damaged = |cause: &dyn std::fmt::Display| {
            refuse(cause, "restore the file from a copy, or remove it").with_path(&path)
        };
        let mut file = File::open(&path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => missing(),
            _ => damaged(&error),
        })?;
        let (mut reader, mut head) = (BufReader::new((&file).take(MAX_HEADER)), String::new());
        reader
            .read_line(&mut head)
            .and_then(|_| reader.read_line(&mut head))
            .map_err(|error| damaged(&error))?;
        let (version, header) = head
            .strip_prefix(MAGIC)
            .and_then(|rest| rest.split_once('\n'))
            .ok_or_else(|| damaged(&"it is no snapshot"))?;
        if version != VERSION {
            return Err(refuse(
                &format!("its format is {version:?}, and this version reads {VERSION}"),
                "upgrade fumehood",
            ));
        }
        let header = serde_json::from_str(header).map_err(|error| damaged(&error))?;
        let size = file
            .seek(SeekFrom::Start(head.len() as u64))
            .and_then(|_| file.metadata())
            .map_err(|error| damaged(&error))?
            .len();
        Ok((Self { id: id.to_owned(), path, size, header, warnings: Vec::new() }, file))
    }

    pub(crate) async fn take(core: &Core, labels: BTreeMap<String, String>) -> Result<Self> {
        let step = "take a snapshot";
        let (copies, folder) = (core.copies(step)?, state::folder(FOLDER)?);
        let id = format!("snap-{}", crate::core::new_id());
        let (path, draft) = (folder.join(&id), folder.join(format!(".{id}")));
        let failed = |error: io::Error| state::unusable(&folder, error);
        // First, so that no kill can leave the draft behind.
        copies.remove_at_end(&draft)?;
        let mut file =
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft).map_err(failed)?;
        let draft = tempfile::TempPath::try_from_path(draft).map_err(failed)?;

        let created = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
        let header = Header {
            created,
            sandbox: core.id.clone(),
            provider: core.provider.name().into(),
            parts: copies.parts(),
            labels,
        };
        let json = serde_json::to_string(&header).map_err(|error| Error::provider(step, error))?;
        if json.len() > 17 << 10 {
            return Err(Error::config(step, "its labels are longer than 16K", "shorten them"));
        }
        file.write_all(format!("{MAGIC}{VERSION}\n{json}\n").as_bytes()).map_err(failed)?;
        let frozen = copies.freeze().await?;
        let warnings = copies.pack(&file).await?;
        drop(frozen);

        let flush = move || file.sync_all().and_then(|()| file.metadata());
        let size = tokio::task::spawn_blocking(flush)
            .await
            .map_err(io::Error::from)
            .flatten()
            .map_err(failed)?
            .len();
        // No await lies between these, so a call that is cancelled leaves nothing.
        draft.persist(&path).map_err(|error| failed(error.error))?;
        sync_folder(&folder).map_err(failed)?;
        Ok(Self { id, path, size, header, warnings })
    }

    /// Whether the guest had a private environment for packages.
    pub(crate) fn has_packages(&self) -> bool {
        self.header.parts.iter().any(|part| part == "packages")
    }

    /// Its unique id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// When it was taken.
    pub fn created(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.header.created)
    }

    /// The bytes that it takes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The id of the sandbox that it was taken of.
    pub fn sandbox(&self) -> &str {
        &self.header.sandbox
    }

    /// That sandbox's provider.
    pub fn provider(&self) -> &str {
        &self.header.provider
    }

    /// The text that it was given when it was taken.
    #[doc(hidden)]
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.header.labels
    }

    /// What was left out. Only the value that [`Sandbox::snapshot`](crate::Sandbox::snapshot) returns has these.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Deletes it, unless it is gone already. Sandboxes that were started from it are not affected.
    pub fn delete(&self) -> Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(Error::file("delete", &self.path, error))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn left_out(count: u64, first: &Path) -> String {
    format!("{count} files that the guest cannot read were left out, such as {}.", first.display())
}

pub(crate) fn not_restored(part: &str) -> String {
    format!("The snapshot's {part} folder was not restored, because this sandbox has none of its own.")
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}
