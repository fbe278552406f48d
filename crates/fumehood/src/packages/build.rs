//! Builds one environment, in a sandbox that can reach the index and nothing else.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use serde_json::json;

use super::IndexSettings;
use crate::{
    AllowList, ByteSize, Error, HostPattern, Output, Result, Sandbox, SandboxConfig, SandboxConfigData,
    discover, escape_controls,
};

pub(super) async fn run(
    folder: &Path,
    python: &Path,
    packages: &[String],
    settings: &IndexSettings,
    config: &SandboxConfigData,
) -> Result<()> {
    let uv = discover::program("uv")
        .filter(|uv| !config.workspace.iter().chain(&config.write).any(|grant| is_within(uv, grant)));
    let mut builder = SandboxConfig::builder()
        .workspace(folder)
        .python(python)
        .memory(ByteSize::mib(8192))
        .max_processes(2048);
    builder = uv.iter().fold(builder, |builder, uv| builder.read(uv));
    builder = config.ca_certs.iter().fold(builder, |builder, path| builder.ca_cert(path));
    let mut builder = builder.timeout(Duration::from_secs(3600));
    builder.expect_network();
    let hint = "packages are installed in a native sandbox with namespaces; where there is none, install them beforehand";
    let sandbox = Sandbox::with_config(builder.isolation("namespaces").build()?)
        .await
        .map_err(|error| error.with_hint(hint))?;
    let request = json!({ "packages": packages, "settings": settings, "uv": uv }).to_string();
    let step = async |name: &str| {
        let command =
            sandbox.python_script("build.py", include_str!("build.py"))?.arg(name).input(request.clone());
        let mut child = command.timeout(sandbox.config().timeout()).spawn().await?;
        while let Some(chunk) = child.next_output().await {
            if name == "install" && std::io::stderr().is_terminal() {
                let text = String::from_utf8_lossy(&chunk.bytes);
                text.lines()
                    .for_each(|line| drop(writeln!(std::io::stderr(), "  {}", escape_controls(line))));
            }
        }
        let output = child.wait().await?;
        if output.success() { Ok(output) } else { Err(failure(packages, &output)) }
    };

    // No package's code has run before the last step, so the first two are to be believed.
    let mut allowed = Vec::new();
    for host in step("indexes").await?.stdout_text().lines() {
        // The operator named it, so it may be on a private address.
        let addresses =
            tokio::net::lookup_host(host).await.into_iter().flatten().map(|address| address.to_string());
        allowed
            .extend(addresses.chain([host.to_owned()]).filter_map(|entry| entry.parse::<HostPattern>().ok()));
    }
    sandbox.set_network_policy(allowed.iter().cloned().collect::<AllowList>()).await?;
    // An index may keep its files on another host. That gets a name's entry, and never an address's.
    let linked = step("files").await?;
    allowed.extend(
        linked.stdout_text().lines().filter_map(|host| host.parse().ok()).filter(HostPattern::is_one_name),
    );
    sandbox.set_network_policy(allowed.into_iter().collect::<AllowList>()).await?;
    step("install").await?;
    sandbox.destroy().await
}

fn is_within(path: &Path, grant: &Path) -> bool {
    grant.canonicalize().is_ok_and(|grant| path.starts_with(grant))
}

fn failure(packages: &[String], output: &Output) -> Error {
    let said = output.stderr_text();
    let last: Vec<_> = said.lines().map(str::trim).filter(|line| !line.is_empty()).rev().take(6).collect();
    let cause = last
        .into_iter()
        .rev()
        .chain(output.error.iter().map(|error| &*error.message))
        .collect::<Vec<_>>()
        .join(" ");
    let hint = match output.denied.first() {
        Some(denial) => format!(
            "the build may reach only the package index, and {} was refused: {}",
            denial.host, denial.reason
        ),
        None => "check the names and versions, and the index in pip's or uv's settings".to_owned(),
    };
    Error::config(format_args!("install {}", packages.join(", ")), crate::text::shorten(&cause, 2000), hint)
}
