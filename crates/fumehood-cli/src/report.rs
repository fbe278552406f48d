//! What the command itself prints.

use std::io::{self, Write};

use anyhow::{Context, Result, anyhow};
use fumehood::{Denial, Limit, Output, escape_controls};

pub(crate) const TIMEOUT: u8 = 124;
pub(crate) const FAILURE: u8 = 125;

/// Writes to standard output. A reader that has gone is not an error.
pub(crate) fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// One line of ours on standard error. It may quote the guest.
pub(crate) fn note(text: &str) {
    writeln!(io::stderr(), "fumehood: {}", escape_controls(text)).ok();
}

/// An error in the library's form.
pub(crate) fn problem(step: &str, cause: impl ToString, hint: &str) -> anyhow::Error {
    anyhow!("cannot {}\n  cause: {}\n  hint: {hint}", escape_controls(step), cause.to_string())
}

/// Reports a failure of our own, and returns its exit code.
pub(crate) fn failure(error: &anyhow::Error, json: bool) -> u8 {
    writeln!(io::stderr(), "error: {error:#}").ok();
    if json {
        let error =
            serde_json::json!({ "name": "SandboxError", "message": format!("{error:#}"), "traceback": "" });
        print(&format!(
            "{}\n",
            serde_json::json!({ "success": false, "exit_code": FAILURE, "error": error })
        ))
        .ok();
    }
    FAILURE
}

/// Says what the guest's own output does not: the limit that ended it, refused hosts, and any warnings.
pub(crate) fn remarks(output: &Output) {
    if let (Some(limit), Some(error)) = (output.limit, &output.error) {
        let flag = match limit {
            Limit::Timeout => "--timeout",
            Limit::Memory => "--memory",
            Limit::Processes => "--max-processes",
            Limit::Disk => "--max-disk or --memory",
            _ => "ulimit -t",
        };
        note(&format!("{}; {flag} sets that limit", error.message));
    }
    for Denial { host, port, reason, hint, .. } in &output.denied {
        note(&format!("{host}:{port} was refused, because {reason}; {hint}"));
    }
    output.warnings.iter().for_each(|warning| note(warning));
}

pub(crate) fn exit_code(output: &Output) -> u8 {
    if output.limit == Some(Limit::Timeout) { TIMEOUT } else { output.status.exit_code() as u8 }
}
