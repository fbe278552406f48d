//! Reads a config file.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::SandboxConfigData;
use crate::{Error, Result};

const MAX_SIZE: u64 = 1 << 20;
/// The providers' options that are paths of this machine's.
const PATH_OPTIONS: [&str; 3] = ["kubeconfig", "java", "classpath"];

/// With a `template`, its settings replace those at the top.
pub(super) fn read(path: &Path, template: Option<&str>) -> Result<SandboxConfigData> {
    let refuse = |cause: String, hint: &str| {
        Error::config(format_args!("read the config file {}", path.display()), cause, hint).with_path(path)
    };
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes));
    if read.map_err(|error| refuse(error.to_string(), "check the path"))? as u64 > MAX_SIZE {
        return Err(refuse("it is larger than 1M".into(), "check that it is the file you meant"));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        return Err(refuse("it is not UTF-8 text".into(), "save it as UTF-8"));
    }
    let parsed = toml::from_str::<SandboxConfigData>(&text).and_then(|data| {
        let Some(name) = template else { return Ok(data) };
        let mut table: toml::Table = toml::from_str(&text)?;
        let own = table.remove("templates").and_then(|all| all.get(name)?.as_table().cloned());
        table.extend(own.unwrap_or_default());
        table.try_into()
    });
    let mut data = parsed.map_err(|error| {
        let line =
            error.span().and_then(|span| text.get(..span.start)).map(|before| before.split('\n').count());
        let cause = format!("line {}: {}", line.unwrap_or(1), error.message());
        refuse(cause, "correct that line; the file is TOML, and docs/configuration.md lists the settings")
    })?;
    anchor(&mut data, path.parent().unwrap_or(Path::new("")));
    Ok(data)
}

/// Makes the file's paths mean the same from wherever it is used.
fn anchor(data: &mut SandboxConfigData, folder: &Path) {
    let from_home = |path: &PathBuf| Some(dirs::home_dir()?.join(path.strip_prefix("~").ok()?));
    // A bare `python3` is looked up on the PATH, and a transcript of `-` is standard error.
    let python = data
        .python
        .iter_mut()
        .filter(|python| python.components().count() > 1 || folder.join(python).is_dir());
    let transcript =
        data.transcript.iter_mut().chain(&mut data.audit_log).filter(|path| path.as_os_str() != "-");
    let folders = data.workspace.iter_mut().chain(&mut data.workspace_parent);
    let resolve = |path: &PathBuf| match path.as_os_str().is_empty() {
        // It is refused later, and must not come to mean the folder.
        true => PathBuf::new(),
        false => from_home(path).unwrap_or_else(|| folder.join(path)),
    };
    for path in folders
        .chain(&mut data.read)
        .chain(&mut data.write)
        .chain(&mut data.ca_certs)
        .chain(python)
        .chain(transcript)
    {
        *path = resolve(path);
    }
    for (_, option) in
        data.provider_options.iter_mut().filter(|(name, _)| PATH_OPTIONS.contains(&name.as_str()))
    {
        let paths = match option {
            Value::Array(several) => several.as_mut_slice(),
            one => std::slice::from_mut(one),
        };
        for path in paths {
            if let Value::String(text) = path {
                *text = resolve(&text.as_str().into()).to_string_lossy().into_owned();
            }
        }
    }
    // These are relative to the workspace.
    for path in &mut data.hide {
        *path = from_home(path).unwrap_or_else(|| path.clone());
    }
}
