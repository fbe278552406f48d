//! `fumehood python`.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueHint};
use fumehood::SandboxConfigData;

use crate::policy::Policy;
use crate::{foreground, repl, report};

const MAX_SCRIPT: u64 = 16 << 20;

#[derive(Args)]
pub(crate) struct Arguments {
    /// Print the result as JSON, in place of the script's output
    #[arg(long)]
    pub(crate) json: bool,
    /// Run this code, in place of a file
    #[arg(short = 'c', value_name = "CODE")]
    code: Option<OsString>,
    /// The script, looked for here and then in the workspace, and its arguments. With -, standard input
    #[arg(value_name = "FILE", trailing_var_arg = true, value_hint = ValueHint::FilePath)]
    rest: Vec<OsString>,
    #[command(flatten)]
    policy: Policy,
}

enum Script {
    /// The guest can open it, so it keeps its place among its modules.
    Granted(PathBuf),
    /// The guest gets a copy of it, and nothing around it.
    Copied(PathBuf, Vec<u8>),
}

pub(crate) async fn run(Arguments { json, code, mut rest, policy }: Arguments) -> Result<u8> {
    let builder = policy.builder()?;
    let names_file = code.is_none() && rest.first().is_some_and(|first| first != "-");
    let script = names_file.then(|| find(rest.remove(0).as_ref(), builder.data())).transpose()?;
    let Some(sandbox) = policy.start(builder, json).await? else { return Ok(0) };
    let python = sandbox.python()?;
    let command = match (script, code) {
        (Some(Script::Granted(path)), _) => python.arg(path),
        (Some(Script::Copied(name, contents)), _) => sandbox.python_script(name, contents)?,
        (None, Some(code)) => python.arg("-c").arg(code),
        (None, None) if rest.is_empty() => return repl::run(&sandbox, json).await,
        (None, None) => python,
    };
    foreground::run(&sandbox, command.args(rest), json).await
}

fn find(name: &Path, config: &SandboxConfigData) -> Result<Script> {
    let refuse = |cause: std::io::Error| {
        let hint = "name a Python file, here or in the workspace, or give the code with -c";
        report::problem(&format!("read the script {}", name.display()), cause, hint)
    };
    let in_workspace = config.workspace().map(|workspace| workspace.join(name));
    let path = in_workspace.filter(|path| !name.exists() && path.exists()).unwrap_or_else(|| name.to_owned());
    path.metadata().map_err(refuse)?;

    // If any folder on the way to it is granted, a guest may have made the rest a link to a secret. So we
    // do not read it, and the link means what it means inside.
    let grants = config
        .workspace()
        .into_iter()
        .chain(config.read().iter().chain(config.write()).map(PathBuf::as_path));
    let grants: Vec<_> = grants.filter_map(|grant| grant.canonicalize().ok()).collect();
    let full = std::path::absolute(&path).map_err(refuse)?;
    let granted = |above: &Path| {
        let real =
            above.canonicalize().ok().filter(|real| grants.iter().any(|grant| real.starts_with(grant)))?;
        Some(real.iter().chain(full.strip_prefix(above).ok()?).collect::<PathBuf>())
    };
    let inside = full.ancestors().filter_map(granted).last();
    if let Some(inside) = inside.filter(|inside| !leaves_by_itself(inside, &grants)) {
        return Ok(Script::Granted(inside));
    }
    let mut contents = Vec::new();
    let read =
        std::fs::File::open(&path).and_then(|file| file.take(MAX_SCRIPT + 1).read_to_end(&mut contents));
    if read.map_err(refuse)? as u64 > MAX_SCRIPT {
        return Err(refuse(std::io::Error::other("it is larger than 16M, and outside the workspace")));
    }
    Ok(Script::Copied(path, contents))
}

/// Whether a path steps out of the grants by `..` alone, as `../job.py` does from the workspace.
fn leaves_by_itself(path: &Path, grants: &[PathBuf]) -> bool {
    let mut at = PathBuf::new();
    for step in path {
        if step == ".." {
            at.pop();
        } else {
            at.push(step);
        }
        if at.is_symlink() {
            return false;
        }
    }
    !grants.iter().any(|grant| at.starts_with(grant))
}
