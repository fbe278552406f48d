//! The `fumehood` command.

mod apparmor;
mod detached;
mod doctor;
mod foreground;
mod mcp;
mod policy;
mod python;
mod repl;
mod report;
#[cfg(target_os = "linux")]
mod serve;
mod terminal;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use fumehood::TimeLimit;

use crate::policy::Policy;

/// Run code that nobody has reviewed, in a sandbox that the Linux kernel enforces.
///
/// The guest's exit code passes through, except that 124 is a timeout and 125 is a failure of fumehood's own.
#[derive(Parser)]
#[command(name = "fumehood", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Action {
    /// Run a command
    Run {
        /// Print the result as JSON, in place of the command's output
        #[arg(long)]
        json: bool,
        /// The program and its arguments. No shell sees them
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
        #[command(flatten)]
        policy: Policy,
    },
    /// Run a Python script, or without one a REPL
    Python(python::Arguments),
    /// Open Bash on a terminal of its own
    Shell(Policy),
    #[command(flatten)]
    Detached(detached::Action),
    /// Offer a sandbox to an MCP client, on standard input and output
    Mcp(Policy),
    /// Serve the E2B SDKs over HTTP. The key is FUMEHOOD_API_KEY, or else a new one
    #[cfg(target_os = "linux")]
    Serve(serve::Arguments),
    /// Start a sandbox, and say what is enforced on this machine
    Doctor {
        /// Print the report as JSON
        #[arg(long)]
        json: bool,
        /// Where AppArmor restricts user namespaces, show and install a profile that lets this binary make them
        #[arg(long, conflicts_with = "json")]
        fix: bool,
    },
    /// Serve the Python package on standard input, which is a socket
    #[command(hide = true)]
    Rpc,
    /// Print a completion script for a shell
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    fumehood::fork_launcher();
    let action = match Cli::try_parse() {
        Ok(cli) => cli.action,
        Err(error) => {
            error.print().ok();
            return ExitCode::from(if error.use_stderr() { report::FAILURE } else { 0 });
        }
    };
    let json = matches!(
        action,
        Action::Run { json: true, .. }
            | Action::Detached(detached::Action::Exec(detached::exec::Arguments { json: true, .. }))
            | Action::Python(python::Arguments { json: true, .. })
    );
    let mut runtime = match action {
        #[cfg(target_os = "linux")]
        Action::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome = runtime.enable_all().build().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(act(action));
        // A read of standard input may still be waiting.
        runtime.shutdown_background();
        outcome
    });
    fumehood::end_templates();
    ExitCode::from(outcome.unwrap_or_else(|error| report::failure(&error, json)))
}

async fn act(action: Action) -> Result<u8> {
    match action {
        Action::Run { json, command, policy } => run(&policy, &command, json).await,
        Action::Shell(policy) => run(&policy, &["bash".into()], false).await,
        Action::Python(arguments) => python::run(arguments).await,
        Action::Detached(action) => detached::act(action).await,
        Action::Mcp(policy) => mcp::run(&policy).await,
        #[cfg(target_os = "linux")]
        Action::Serve(arguments) => serve::run(arguments).await,
        Action::Rpc => Ok(fumehood_server::rpc::serve_parent().await.map(|()| 0)?),
        Action::Doctor { fix: true, .. } => apparmor::fix(),
        Action::Doctor { json, .. } => doctor::run(json).await,
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fumehood", &mut script);
            report::print(&String::from_utf8(script)?).map(|()| 0)
        }
    }
}

async fn run(policy: &Policy, command: &[OsString], json: bool) -> Result<u8> {
    let Some(sandbox) = policy.start(policy.builder()?.default_timeout(TimeLimit::NONE), json).await? else {
        return Ok(0);
    };
    let program = command.first().and_then(|program| program.to_str());
    let program = program.ok_or_else(|| {
        report::problem("run that program", "its name is not UTF-8", "start it through `env`")
    })?;
    let code = foreground::run(&sandbox, sandbox.command(program).args(&command[1..]), json).await?;
    foreground::end(sandbox).await.map(|()| code)
}
