//! Writes changes as a patch that `git apply` takes. Comments before it say what else an apply would do.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fumehood_guard::{MAX_INDEX, config, git_dir_of, read_index, read_pointer, walk};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use rustix::fs::Mode;
use similar::TextDiff;

use super::git;
use super::references::{self, Target};
use super::review::Verdict;
use super::scan::{Found, at_path, link_target, open_hosts, open_staged};

/// The most that the files in one patch may take.
const MOST_BYTES: u64 = 256 << 20;
const MAX_IGNORE_FILE: u64 = 1 << 20;
/// After this long on one file, the patch is no longer the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// Which files git would ignore, in the guest's view.
struct Ignored<'a> {
    workspace: &'a Path,
    /// Opens the guest's version of a host's path.
    open: &'a dyn Fn(&Path) -> io::Result<File>,
    by_folder: HashMap<PathBuf, Gitignore>,
    excluded: Vec<Gitignore>,
    tracked: Option<BTreeSet<PathBuf>>,
}

fn patterns(folder: &Path, file: io::Result<File>) -> Gitignore {
    let (text, mut builder) =
        (file.and_then(|it| walk::read_open(&it, MAX_IGNORE_FILE)), GitignoreBuilder::new(folder));
    encoding_rs::UTF_8
        .decode(&text.unwrap_or_default())
        .0
        .lines()
        .for_each(|line| _ = builder.add_line(None, line));
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}

impl Ignored<'_> {
    fn matches(&mut self, path: &Path, is_dir: bool) -> bool {
        let folders = path.ancestors().skip(1).take_while(|it| it.starts_with(self.workspace));
        for folder in folders {
            let read = || patterns(folder, (self.open)(&folder.join(".gitignore")));
            let found = self.by_folder.entry(folder.to_owned()).or_insert_with(read).matched(path, is_dir);
            if !found.is_none() {
                return found.is_ignore();
            }
        }
        self.excluded
            .iter()
            .map(|it| it.matched(path, is_dir))
            .find(|it| !it.is_none())
            .is_some_and(|it| it.is_ignore())
    }

    fn contains(&mut self, path: &Path) -> bool {
        let above = Vec::from_iter(path.ancestors().skip(1).take_while(|it| *it != self.workspace));
        (above.into_iter().rev().any(|folder| self.matches(folder, true)) || self.matches(path, false))
            && !self.is_tracked(path)
    }

    /// By either side.
    fn is_tracked(&mut self, path: &Path) -> bool {
        let list = || {
            let mut tracked = BTreeSet::new();
            for file in
                git::index_of(self.workspace).iter().flat_map(|index| [open_hosts(index), (self.open)(index)])
            {
                let bytes = file.and_then(|it| walk::read_open(&it, MAX_INDEX)).unwrap_or_default();
                read_index(&bytes, |entry| _ = tracked.insert(entry.path.to_owned()));
            }
            tracked
        };
        path.strip_prefix(self.workspace)
            .is_ok_and(|name| self.tracked.get_or_insert_with(list).contains(name))
    }
}

/// One side of a file, as git would store it.
struct Blob {
    mode: u32,
    bytes: Vec<u8>,
}

/// `open` opens the guest's version of a host's path.
pub(super) fn write(
    verdicts: &[Verdict],
    workspace: &Path,
    open: &dyn Fn(&Path) -> io::Result<File>,
) -> io::Result<String> {
    let common = git_dir_of(workspace).map(|own| read_pointer(&own.join("commondir"), "").unwrap_or(own));
    let hash = object_format(common.as_deref());
    let files = [common.map(|it| it.join("info/exclude")), ignore::gitignore::gitconfig_excludes_path()];
    let excluded = files.into_iter().flatten().map(|path| patterns(workspace, File::open(path))).collect();
    let mut ignored = Ignored { workspace, open, by_folder: HashMap::new(), excluded, tracked: None };
    let in_work_tree = verdicts.iter().filter(|it| it.part.is_none());
    let (shown, left_out): (Vec<_>, Vec<_>) =
        in_work_tree.partition(|it| it.hold.is_some() || it.is_granted || !ignored.contains(&it.path));
    let mut patch = comments(verdicts, &left_out, workspace);
    let (mut room, owner) = (MOST_BYTES, rustix::fs::stat(workspace)?.st_uid);
    for it in shown {
        let mut read = |found: Option<Found>, path: &Path, open: fn(&Path) -> io::Result<File>| {
            let Some(found) = found.filter(|it| it.kind().is_file() || it.kind().is_symlink()) else {
                return Ok(None);
            };
            let too_large =
                || io::Error::new(io::ErrorKind::FileTooLarge, "the changed files take more than 256M");
            room = room.checked_sub(found.0.st_size as u64).ok_or_else(too_large)?;
            io::Result::Ok(Some(match found.kind().is_symlink() {
                true => Blob { mode: 0o120_000, bytes: link_target(path)? },
                false => Blob {
                    mode: if found.mode().contains(Mode::XUSR) { 0o100_755 } else { 0o100_644 },
                    bytes: walk::read_open(&open(path)?, MOST_BYTES)?,
                },
            }))
        };
        let name = it.path.strip_prefix(workspace).unwrap_or(&it.path);
        // A guest can remove a file that it cannot read, and a model reads this.
        let is_open =
            |Found(stat): Found| stat.st_mode & if stat.st_uid == owner { 0o400 } else { 0o004 } != 0;
        if it.old.is_some_and(|old| old.kind().is_file() && !is_open(old)) {
            writeln!(
                patch,
                "diff --git {0} {1}\nBinary files {0} and {1} differ",
                quoted("a/", name),
                quoted("b/", name)
            )
            .ok();
            continue;
        }
        let old = read(it.old, &it.path, open_hosts).map_err(at_path(&it.path))?;
        let new = read(it.new, &it.staged, open_staged).map_err(at_path(&it.path))?;
        match (&old, &new) {
            (Some(a), Some(b)) if (a.mode ^ b.mode) & 0o170_000 != 0 => {
                patch += &file(hash, name, Some(a), None)?;
                patch += &file(hash, name, None, Some(b))?;
            }
            (Some(a), Some(b)) if (a.mode, &a.bytes) == (b.mode, &b.bytes) => {}
            (None, None) => {}
            _ => patch += &file(hash, name, old.as_ref(), new.as_ref())?,
        }
    }
    Ok(patch)
}

fn comments(verdicts: &[Verdict], ignored: &[&Verdict], workspace: &Path) -> String {
    let name = |path: &Path| quoted("", path.strip_prefix(workspace).unwrap_or(path));
    let target = |target| match target {
        Target::Absent => "none".to_owned(),
        Target::Named(name) => quoted("", &name),
        Target::Unknown => "unreadable".to_owned(),
    };
    let line =
        |(path, (from, to)): (PathBuf, _)| format!("# {}: {} -> {}\n", name(&path), target(from), target(to));
    let mut text: String = references::moves(verdicts).into_iter().map(line).collect();
    for it in verdicts.iter().filter(|it| it.part.is_some() && it.path.ends_with("reftable/tables.list")) {
        writeln!(text, "# {}: references have changed", name(&it.path)).ok();
    }
    for it in verdicts.iter().filter(|it| it.part.is_some() && it.is_granted && !it.is_dir()) {
        writeln!(text, "# {}: changed, and applied under its write grant", name(&it.path)).ok();
    }
    if let count @ 1.. = ignored.iter().filter(|it| !it.is_dir() && !it.was_dir()).count() {
        writeln!(text, "# Changed files that git ignores, which are not shown and are applied too: {count}")
            .ok();
    }
    text
}

/// As git quotes a name, if it must.
fn quoted(prefix: &str, name: &Path) -> String {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", byte as char),
        b' '..=b'~' => (byte as char).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    let text: String = name.as_os_str().as_bytes().iter().map(escape).collect();
    if text.contains(['\\', ' ']) { format!("\"{prefix}{text}\"") } else { format!("{prefix}{text}") }
}

/// A binary patch names its files by the repository's own kind of hash.
fn object_format(repository: Option<&Path>) -> &'static Algorithm {
    let text = repository.and_then(|it| walk::read(&it.join("config"), config::MAX_SIZE).ok());
    let is_sha256 =
        |it: &config::Entry| it.key == b"extensions.objectformat" && it.value.as_deref() == Some(b"sha256");
    if config::parse(&text.unwrap_or_default()).entries.iter().any(is_sha256) {
        &SHA256
    } else {
        &SHA1_FOR_LEGACY_USE_ONLY
    }
}

fn file(hash: &'static Algorithm, name: &Path, old: Option<&Blob>, new: Option<&Blob>) -> io::Result<String> {
    let (a, b) = (quoted("a/", name), quoted("b/", name));
    let mut text = format!("diff --git {a} {b}\n");
    text += &match (old.map(|it| it.mode), new.map(|it| it.mode)) {
        (None, Some(mode)) => format!("new file mode {mode:o}\n"),
        (Some(mode), None) => format!("deleted file mode {mode:o}\n"),
        (Some(old), Some(new)) if old != new => format!("old mode {old:o}\nnew mode {new:o}\n"),
        _ => String::new(),
    };
    let [before, after] = [old, new].map(|it| it.map_or(&[][..], |it| &it.bytes));
    match [before, after].map(|bytes| str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))) {
        _ if before == after => {}
        [Some(before), Some(after)] => {
            let [from, to] =
                [(old, a), (new, b)].map(|(side, name)| side.map_or("/dev/null".into(), |_| name));
            writeln!(text, "--- {from}\n+++ {to}").ok();
            hunks(before, after, &mut text);
        }
        _ => {
            let id = |side: Option<&Blob>| {
                let stored =
                    |it: &Blob| [format!("blob {}\0", it.bytes.len()).as_bytes(), &it.bytes].concat();
                side.map_or("00".repeat(hash.output_len()), |it| hex::encode(digest(hash, &stored(it))))
            };
            writeln!(text, "index {}..{}\nGIT binary patch\n{}", id(old), id(new), literal(after)?).ok();
        }
    }
    Ok(text)
}

/// Only a line feed ends a line for git. The library would take a carriage return too.
fn hunks(before: &str, after: &str, text: &mut String) {
    let [before, after] = [before, after].map(|it| Vec::from_iter(it.split_inclusive('\n')));
    for hunk in
        TextDiff::configure().timeout(DIFF_TIMEOUT).diff_slices(&before, &after).unified_diff().iter_hunks()
    {
        writeln!(text, "{}", hunk.header()).ok();
        for line in hunk.iter_changes() {
            let ending = if line.value().ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
            write!(text, "{}{}{ending}", line.tag(), line.value()).ok();
        }
    }
}

fn literal(bytes: &[u8]) -> io::Result<String> {
    let mut packer = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes)?;
    let mut text = format!("literal {}\n", bytes.len());
    for line in packer.finish()?.chunks(52) {
        // A letter gives the line's length.
        text.push(BASE85[9 + line.len()] as char);
        for group in line.chunks(4) {
            let number = (0..4).fold(0, |sum, at| sum << 8 | u32::from(*group.get(at).unwrap_or(&0)));
            text.extend((0..5).rev().map(|place| BASE85[(number / 85u32.pow(place) % 85) as usize] as char));
        }
        text.push('\n');
    }
    Ok(text)
}
