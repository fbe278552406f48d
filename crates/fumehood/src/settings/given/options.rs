//! Every setting, in one table. `table.rs` says what each part of a row gives.
//!
//! No setting can be ignored. A provider that lacks what a row `needs` refuses it. Each one that has it takes the
//! row's group apart whole, so a new row does not compile until they all enforce it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fumehood_proxy::{HostPattern, NetworkPolicy};

use super::table::table;
use super::{SandboxConfigBuilder, SandboxConfigData, file};
use crate::settings::secret::SecretSetting;
use crate::settings::{ForwardEnv, Gpus, Redacted};
use crate::values::{ByteSize, Capability, TimeLimit};

#[cfg(feature = "_front_ends")]
use super::flags;

#[cfg(feature = "_front_ends")]
type Builder = SandboxConfigBuilder;

table! {
    /// What [`Settings::resolve`](crate::settings::Settings::resolve) gives a type or a default of its own.
    struct General {
        /// Where code runs: one of [`Provider::all`](crate::Provider::all), by name. The default is `native`.
        provider: Option<String> {
            needs: [],
            set: provider(name: impl Into<String>) => provider.replace(name.into()),
            get: &str => provider.as_deref().unwrap_or("native"),
            flag: Option<String> => Builder::provider, (long, value_name = "NAME",
                help = "Where code runs: native, local, process, docker, kubernetes, e2b, daytona or graalpy [default: native]"),
        }
        /// Sets an option of the provider's own, such as `runtime`. docs/providers.md lists them.
        #[schemars(with = "BTreeMap<String, serde_json::Value>")]
        provider_options: Redacted<BTreeMap<String, ProviderOption>> {
            needs: [],
            set: provider_option(name: impl Into<String>, value: impl serde::Serialize)
                => provider_options.insert(name.into(), ProviderOption::of(value)),
            flag: Vec<(String, serde_json::Value)> => |builder, (name, value)| builder.provider_option(name, value),
                (long = "provider-option", value_name = "NAME=VALUE", value_parser = flags::provider_option,
                help = "Set an option of the provider's, such as runtime=runsc. A value that is JSON is taken as JSON"),
        }
        /// Insists on a kind of isolation, as [`Enforced`](crate::Enforced) names it.
        isolation: Option<String> {
            needs: [],
            set: isolation(kind: impl Into<String>) => isolation.replace(kind.into()),
            get: Option<&str> => isolation.as_deref(),
            flag: Option<String> => Builder::isolation, (long, value_name = "KIND",
                help = "Insist on a kind of isolation. landlock is a weaker one, for a host that refuses user namespaces"),
        }
        /// Runs the guest on a container image, where it may be root and write anywhere. The image's `USER`, `ENV` and
        /// `WORKDIR` hold. docs/images.md lists the ways to name one.
        image: Option<String> {
            needs: [Image],
            set: image(name: impl Into<String>) => image.replace(name.into()),
            get: Option<&str> => image.as_deref(),
            flag: Option<String> => Builder::image, (long, value_name = "IMAGE",
                help = "Run on a container image, such as python:3.13-slim or oci-archive:FILE"),
        }
        /// Whom the guest runs as on its image: a name, or `UID[:GID]`. The default is the image's `USER`, or else root.
        user: Option<String> {
            needs: [Users],
            set: user(name: impl Into<String>) => user.replace(name.into()),
            get: Option<&str> => user.as_deref(),
            flag: Option<String> => Builder::user, (long, value_name = "USER",
                help = "Whom to run as on the image: a name, or UID[:GID] [default: the image's USER, else root]"),
        }
        /// An existing folder for the guest to work in. It keeps its path inside, and is never removed.
        /// Without one, a workspace is generated and appears as `/workspace`.
        workspace: Option<PathBuf> {
            needs: [HostFiles],
            set: workspace(path: impl Into<PathBuf>) => workspace.replace(path.into()),
            get: Option<&Path> => workspace.as_deref(),
            flag: Option<PathBuf> => Builder::workspace, (long, value_name = "DIR", value_hint = clap::ValueHint::DirPath,
                help = "The folder to work in [default: a new one, removed at the end]"),
            path: file::absolute,
        }
        /// Keeps the guest's changes to the named workspace apart, until they are [applied](crate::Sandbox::apply).
        staged: bool {
            needs: [Staging],
            set: staged(is_staged: bool) => *staged = is_staged,
            get: bool => *staged,
            flag: Option<bool> => Builder::staged, (long, num_args = 0, default_missing_value = "true",
                help = "Keep the guest's changes to the workspace apart, for `fumehood diff` and `fumehood apply`"),
        }
        /// Where a generated workspace goes. The default is the state directory.
        workspace_parent: Option<PathBuf> {
            needs: [],
            set: workspace_parent(path: impl Into<PathBuf>) => workspace_parent.replace(path.into()),
            get: Option<&Path> => workspace_parent.as_deref(),
            flag: Option<PathBuf> => Builder::workspace_parent, (long, value_name = "DIR",
                value_hint = clap::ValueHint::DirPath, help = "Where a generated workspace goes [default: the state directory]"),
            path: file::absolute,
        }
        /// Whether a generated workspace stays after the sandbox ends.
        keep_workspace: bool {
            needs: [],
            set: keep_workspace(keep: bool) => *keep_workspace = keep,
            get: bool => *keep_workspace,
            flag: Option<bool> => Builder::keep_workspace, (long, num_args = 0, default_missing_value = "true",
                help = "Keep a generated workspace, and print its path"),
        }
        /// How much a named workspace and the `write` grants may grow by. The default is 32G, and
        /// [`ByteSize::UNLIMITED`] lifts it. A generated workspace that is given a size is kept in memory, where the
        /// kernel holds it, the home and the temporary folders to that size together.
        #[serde(deserialize_with = "crate::values::units::size_limit")]
        max_disk: Option<ByteSize> {
            needs: [DiskLimit] unless Some(ByteSize::UNLIMITED),
            set: max_disk(size: ByteSize) => max_disk.replace(size),
            get: Option<ByteSize> => *max_disk,
            flag: Option<ByteSize> => Builder::max_disk, (long, value_name = "SIZE", value_parser = flags::size_limit,
                allow_hyphen_values = true,
                help = "How much the guest may add to its workspace and write grants, or `none`. A size puts a generated workspace in memory [default: 32G]"),
        }
        /// The time limit of each command and cell. The default is 30 seconds.
        timeout: Option<TimeLimit> {
            needs: [],
            set: timeout(limit: impl Into<TimeLimit>) => timeout.replace(limit.into()),
            get: TimeLimit => timeout.unwrap_or(Duration::from_secs(30).into()),
            flag: Option<TimeLimit> => Builder::timeout, (long, value_name = "TIME",
                value_parser = flags::unit::<TimeLimit>, allow_negative_numbers = true,
                help = "The time limit, such as 30, 500ms, 2m or none [default: 30, but none for run, shell, build, serve and kernel]"),
        }
        /// How long the sandbox lasts, and each of its forks. The default is until it is dropped.
        ttl: Option<TimeLimit> {
            needs: [],
            set: ttl(limit: impl Into<TimeLimit>) => ttl.replace(limit.into()),
            get: Option<TimeLimit> => *ttl,
            flag: Option<TimeLimit> => Builder::ttl, (long, value_name = "TIME", value_parser = flags::unit::<TimeLimit>,
                allow_negative_numbers = true, help = "How long the sandbox lasts [default: 1h for create, else no limit]"),
        }
        /// How much of each output stream a result keeps, half from each end. The default is 1M.
        max_output: Option<ByteSize> {
            needs: [],
            set: max_output(size: ByteSize) => max_output.replace(size),
            get: ByteSize => max_output.unwrap_or(ByteSize::mib(1)),
            flag: Option<ByteSize> => Builder::max_output, (long, value_name = "SIZE",
                value_parser = flags::unit::<ByteSize>, allow_hyphen_values = true,
                help = "How much of each stream --json and --transcript keep [default: 1M]"),
        }
        /// The Python to use: an executable, a virtual environment's folder, or a name on the `PATH`.
        /// The default is the workspace's `.venv`, or else `python3`.
        python: Option<PathBuf> {
            needs: [],
            set: python(program: impl Into<PathBuf>) => python.replace(program.into()),
            get: Option<&Path> => python.as_deref(),
            flag: Option<PathBuf> => Builder::python, (long, value_name = "PATH",
                help = "The interpreter or virtual environment that `python` means [default: the workspace's .venv, else python3]"),
            path: file::program,
        }
        /// Adds a requirement, such as `pandas>=2`, to a cached virtual environment that becomes the guest's
        /// Python. It holds these packages alone, and the first start builds it.
        packages: Vec<String> {
            needs: [HostFiles, Loopback],
            set: package(requirement: impl Into<String>) => packages.push(requirement.into()),
            get: &[String] => packages,
            flag: Vec<String> => Builder::package, (long = "package", value_name = "REQUIREMENT",
                help = "Install a Python package, in an environment that is cached"),
        }
        /// Lets the guest read the caller's download caches, such as Cargo's and npm's, so that it can build offline. They
        /// may hold private source. What the guest writes there goes with the sandbox.
        caches: bool {
            needs: [Staging],
            set: caches(are_shown: bool) => *caches = are_shown,
            get: bool => *caches,
            flag: Option<bool> => Builder::caches, (long, num_args = 0, default_missing_value = "true",
                help = "Let the guest read your package managers' download caches, to build offline"),
        }
        /// Lets the guest use GPUs. That puts their driver in its reach, and their memory is not limited.
        #[schemars(with = "Option<crate::settings::gpus::Given>")]
        gpus: Option<Gpus> {
            needs: [Gpus] unless Some(Gpus::NONE),
            set: gpus(which: impl Into<Gpus>) => gpus.replace(which.into()),
            get: Option<&Gpus> => gpus.as_ref(),
            flag: Vec<Gpus> => flags::gpus, (long = "gpu", visible_alias = "gpus", value_name = "all|INDEX",
                value_parser = flags::unit::<Gpus>, help = "Let the guest use a GPU, or all of them"),
        }
        /// Allows [`Sandbox::fork`](crate::Sandbox::fork). A sandbox and its forks are one trust domain, and their
        /// Python interpreters may call `setns`.
        forkable: bool {
            needs: [Fork],
            set: forkable(allow: bool) => *forkable = allow,
            get: bool => *forkable,
            flag: Option<bool> => Builder::forkable, (long, num_args = 0, default_missing_value = "true",
                help = "Allow the sandbox to be forked"),
        }
        /// Starts with the files of a [`Snapshot`](crate::Snapshot). A named workspace must be empty.
        snapshot: Option<String> {
            needs: [Snapshot],
            set: snapshot(id: impl Into<String>) => snapshot.replace(id.into()),
            get: Option<&str> => snapshot.as_deref(),
            flag: Option<String> => Builder::snapshot, (long, value_name = "ID", help = "Start with the files of a snapshot"),
        }
        /// Appends a transcript to a file, or to standard error for `-`: each `$ command`, its output, and
        /// `OK` or `FAIL` with its exit code. Every line starts with `sandbox:<id>`.
        transcript: Option<PathBuf> {
            needs: [],
            set: transcript(path: impl Into<PathBuf>) => transcript.replace(path.into()),
            get: Option<&Path> => transcript.as_deref(),
            flag: Option<PathBuf> => Builder::transcript, (long, value_name = "FILE",
                help = "Append each command, its output and its exit code to a file, or to standard error for -"),
            path: file::log,
        }
    }

    /// The host's files that the guest sees. The native provider's survey enforces these.
    struct Grants {
        /// Lets the guest read a file or folder, at the same path.
        read: Vec<PathBuf> {
            needs: [Grants],
            set: read(path: impl Into<PathBuf>) => read.push(path.into()),
            get: &[PathBuf] => read,
            flag: Vec<PathBuf> => Builder::read, (long, value_name = "PATH", help = "Let the guest read a file or folder"),
            path: file::absolute,
        }
        /// Lets the guest read and write a file or folder, at the same path. Inside the workspace, this lifts the guard
        /// on that very path.
        write: Vec<PathBuf> {
            needs: [Grants],
            set: write(path: impl Into<PathBuf>) => write.push(path.into()),
            get: &[PathBuf] => write,
            flag: Vec<PathBuf> => Builder::write, (long, value_name = "PATH",
                help = "Let the guest write a file or folder, even a guarded one such as .git/hooks"),
            path: file::absolute,
        }
        /// Shows the guest an empty, read-only file or folder in place of this one. A relative path is
        /// taken from the workspace. It may be a pattern such as `*.pem`, which with no slash matches at any depth.
        hide: Vec<PathBuf> {
            needs: [Grants],
            set: hide(path: impl Into<PathBuf>) => hide.push(file::in_workspace(&path.into(), Path::new(""))),
            get: &[PathBuf] => hide,
            flag: Vec<PathBuf> => Builder::hide, (long, value_name = "PATH",
                help = "Mask a file or folder, relative to the workspace, or all that match a pattern such as '*.pem'"),
            path: file::in_workspace,
        }
    }

    /// The guest's ways out. `Egress` enforces these.
    struct Network {
        /// Lets the guest reach these hosts, through the proxy. `localhost:PORT` forwards that port of the host in.
        /// An allowed host can also be sent anything that the guest can read.
        #[schemars(with = "Option<Vec<String>>")]
        allow_hosts: Option<Vec<HostPattern>> {
            needs: [Isolation],
            set: allow_hosts(hosts: impl IntoIterator<Item = HostPattern>) => allow_hosts.get_or_insert_default().extend(hosts),
            get: Option<&[HostPattern]> => allow_hosts.as_deref(),
            flag: Vec<HostPattern> => |builder, host| builder.allow_hosts([host]),
                (long = "allow-host", value_name = "HOST", value_delimiter = ',',
                help = "Let the guest reach a host: name, *.name, * or a CIDR range, each with :PORT or not. localhost:PORT \
                        forwards that port in"),
        }
        /// Sets the variable `name` to a placeholder. The proxy puts `value` in its place, in the headers of
        /// HTTPS requests to `hosts` alone, which must be allowed too.
        secrets: BTreeMap<String, SecretSetting> {
            needs: [Network],
            set: secret(name: impl Into<String>, value: impl Into<String>, hosts: impl IntoIterator<Item = HostPattern>)
                => secrets.insert(name.into(), SecretSetting { value: Some(value.into()), hosts: Vec::from_iter(hosts) }),
            get: impl Iterator<Item = &str> => secrets.keys().map(String::as_str),
            flag: Vec<(String, Vec<HostPattern>)> => |builder, (name, hosts)| builder.secret_from_env(name, hosts),
                (long = "secret", value_name = "NAME=HOST,...", value_parser = flags::Secret,
                help = "Give the guest a placeholder for your variable NAME, which only these hosts get the value of"),
        }
        /// Trusts the certificate authorities in a PEM file, besides the host's: in the guest and in the proxy.
        ca_certs: Vec<PathBuf> {
            needs: [Network],
            set: ca_cert(path: impl Into<PathBuf>) => ca_certs.push(path.into()),
            get: &[PathBuf] => ca_certs,
            flag: Vec<PathBuf> => Builder::ca_cert, (long = "ca-cert", value_name = "FILE",
                help = "Trust the certificate authorities in a PEM file too"),
            path: file::absolute,
        }
        /// Appends a line of JSON for each connection, allowed or refused, to a file, or to standard error for `-`.
        audit_log: Option<PathBuf> {
            needs: [Network],
            set: audit_log(path: impl Into<PathBuf>) => audit_log.replace(path.into()),
            get: Option<&Path> => audit_log.as_deref(),
            flag: Option<PathBuf> => Builder::audit_log, (long, value_name = "FILE",
                help = "Append a line of JSON for each connection to a file, or to standard error for -"),
            path: file::log,
        }
    }

    /// The guest's environment. `providers::environment` applies these.
    struct Variables {
        /// Sets a variable for the guest, over any that is forwarded.
        env: Redacted<BTreeMap<String, String>> {
            needs: [],
            set: env(name: impl Into<String>, value: impl Into<String>) => env.insert(name.into(), value.into()),
            get: &BTreeMap<String, String> => env,
            flag: Vec<(String, String)> => |builder, (name, value)| builder.env(name, value),
                (long, value_name = "NAME=VALUE", value_parser = flags::assignment, help = "Set a variable"),
        }
        /// Which of the caller's variables the guest gets: `true`, `false`, or names. Unset, `native`
        /// forwards the locale and `TERM`, and `local` forwards `PATH`, `HOME`, `LANG`, `LC_ALL`, `TMPDIR`
        /// and `TERM`.
        forward_env: Option<ForwardEnv> {
            needs: [],
            set: forward_env(which: impl Into<ForwardEnv>) => forward_env.replace(which.into()),
            get: Option<&ForwardEnv> => forward_env.as_ref(),
            flag: Vec<ForwardEnv> => flags::forward_env, (long, value_name = "NAME", value_parser = flags::forwarded,
                help = "Pass on one of your own variables, or all (true) or none (false)"),
        }
    }

    /// What the guest may take of the machine. Each provider that can enforces these.
    struct Limits {
        /// The memory of all the guest's processes and in-memory files together. The default is 2G.
        memory: Option<ByteSize> {
            needs: [Size],
            set: memory(size: ByteSize) => memory.replace(size),
            get: Option<ByteSize> => *memory,
            flag: Option<ByteSize> => Builder::memory, (long, value_name = "SIZE", value_parser = flags::unit::<ByteSize>,
                allow_hyphen_values = true, help = "The memory limit, such as 512M [default: 2G]"),
        }
        /// How many cores' worth of processor time the guest gets. The default is no limit.
        cpus: Option<f64> {
            needs: [Size],
            set: cpus(cores: f64) => cpus.replace(cores),
            get: Option<f64> => *cpus,
            flag: Option<f64> => Builder::cpus, (long, value_name = "CORES", allow_negative_numbers = true,
                help = "How many cores' worth of processor time [default: no limit]"),
        }
        /// How many processes and threads the guest may have at once. The default is 512.
        max_processes: Option<u32> {
            needs: [Limits],
            set: max_processes(count: u32) => max_processes.replace(count),
            get: Option<u32> => *max_processes,
            flag: Option<u32> => Builder::max_processes, (long, value_name = "COUNT", allow_negative_numbers = true,
                help = "How many processes and threads at once [default: 512]"),
        }
    }

    /// How Python cells run. The interpreter's startup message carries these.
    struct Cells {
        /// Has each Python interpreter start with this module imported, and the first start with the sandbox. On
        /// `native` the imports are done once, in a template that later sandboxes of this process fork from.
        preload: Vec<String> {
            needs: [],
            set: preload(module: impl Into<String>) => preload.push(module.into()),
            get: &[String] => preload,
            flag: Vec<String> => Builder::preload, (long, value_name = "MODULE", value_delimiter = ',',
                help = "Have each Python interpreter start with this module imported"),
        }
        /// Whether a Python interpreter keeps a standby, which takes over with the variables from before a
        /// cell that crashes or cannot be interrupted. The default is true.
        rollback: Option<bool> {
            needs: [],
            set: rollback(keep: bool) => rollback.replace(keep),
            get: bool => rollback.unwrap_or(true),
            flag: Option<bool> => Builder::rollback, (long = "no-rollback", num_args = 0, default_missing_value = "false",
                help = "Keep no standby, so that a cell which crashes or cannot be interrupted loses the variables"),
        }
        /// Restricts Python cells to these top-level packages and a small set of builtins. This guards
        /// against accidents, and is no security boundary.
        allowed_modules: Option<Vec<String>> {
            needs: [],
            set: allowed_modules(names: impl IntoIterator<Item = impl Into<String>>)
                => allowed_modules.get_or_insert_default().extend(names.into_iter().map(Into::into)),
            get: Option<&[String]> => allowed_modules.as_deref(),
            flag: Vec<String> => |builder, name| builder.allowed_modules([name]),
                (long = "allowed-module", value_name = "MODULE", value_delimiter = ',',
                help = "Restrict Python cells to these packages and basic builtins. It is no security boundary"),
        }
        /// Restricts Python cells likewise, and gives them these builtins besides.
        allowed_builtins: Option<Vec<String>> {
            needs: [],
            set: allowed_builtins(names: impl IntoIterator<Item = impl Into<String>>)
                => allowed_builtins.get_or_insert_default().extend(names.into_iter().map(Into::into)),
            get: Option<&[String]> => allowed_builtins.as_deref(),
            flag: Vec<String> => |builder, name| builder.allowed_builtins([name]),
                (long = "allowed-builtin", value_name = "NAME", value_delimiter = ',',
                help = "Restrict Python cells likewise, and give them this builtin besides"),
        }
    }
}

/// A value of `provider_options`, or why JSON cannot hold it. The builder's method has no way to fail.
#[derive(Clone, PartialEq, serde::Deserialize)]
#[serde(from = "serde_json::Value")]
pub(crate) struct ProviderOption(pub(crate) Result<serde_json::Value, String>);

impl ProviderOption {
    fn of(value: impl serde::Serialize) -> Self {
        Self(serde_json::to_value(value).map_err(|error| error.to_string()))
    }
}

impl From<serde_json::Value> for ProviderOption {
    fn from(value: serde_json::Value) -> Self {
        Self(Ok(value))
    }
}
