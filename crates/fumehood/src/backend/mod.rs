//! What a provider implements: starting processes, moving files and ending the sandbox. Deadlines, output caps, results
//! and interpreters are built on that, once.

mod facts;
pub(crate) mod files;
mod interface;
mod process;

pub(crate) use self::facts::{Environment, Facts, Runner};
pub use self::interface::not_staged;
pub(crate) use self::interface::{
    Backend, Edit, Frozen, LeftOut, Nesting, Opening, Packing, Pressure, Started,
};
pub(crate) use self::process::{Action, Control, Event, Events, Exit, Process, Reader, Spec, Writer};

/// Where the proxy listens on the sandbox's own loopback, above the ports that the kernel hands out.
pub(crate) const PROXY_PORT: u16 = 61080;

/// Our own files in a guest that has a root of its own. No grant can cover this folder.
pub(crate) const OWN: &str = "/.fumehood";
/// The part of [`OWN`] that is written while the sandbox runs.
pub(crate) const OWN_TEMP: &str = "/.fumehood/run";
/// The folder among those files of the virtual environment that a guest installs into.
pub(crate) const LAYER: &str = "venv";
/// Starts a script that runs in the Python beside it, wherever a snapshot brings the two. Both `sh` and Python can read it.
pub(crate) const RELOCATABLE_HEAD: &str = r#"#!/bin/sh
'''exec' "$(dirname "$(readlink -f "$0")")/python" "$0" "$@"
'''
"#;
pub(crate) const GENERATED_WORKSPACE: &str = "/workspace";
pub(crate) const HOSTNAME: &str = "fumehood";
/// The text of `/etc/hosts`.
pub(crate) const HOSTS: &str = "127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 fumehood\n";
/// What sends ssh through the proxy.
pub(crate) const SSH_CONFIG: &str =
    "Host * !localhost !127.0.0.1\n    ProxyCommand /.fumehood/bin/fumehood-connect %h %p\n";
