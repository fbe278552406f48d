//! The owner's handle on its launcher.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::protocol::Launch;
use crate::{entry, wire};

/// Names the `fumehood` binary, for a program that has this crate in a shared library.
const BINARY: &str = "FUMEHOOD_BINARY";

/// A running launcher. It lives as long as this process does.
#[derive(Debug)]
pub struct Launcher {
    process: Child,
    socket: OwnedFd,
}

impl Launcher {
    /// Starts a launcher without waiting for it. With these options the standard library uses
    /// `posix_spawn`, whose cost does not grow with this process.
    pub fn start() -> io::Result<Self> {
        if entry::is_set_id() {
            return Err(io::Error::other("a set-user-id program cannot start sandboxes"));
        }
        let (socket, theirs) = wire::pair()?;
        // It needs what the loader needed to start us, and what `busctl` needs to find systemd.
        let needed = std::env::vars_os()
            .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"LD_") || name == "XDG_RUNTIME_DIR");
        let process = Command::new(executable()?)
            .arg0("fumehood-init")
            .env_clear()
            .envs(needed)
            .env(entry::MARKER, std::process::id().to_string())
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { process, socket })
    }

    /// Whether it is still there to serve.
    pub fn is_alive(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// Asks for a sandbox, and returns the control socket on which the answers come.
    pub fn launch(&self, launch: &Launch) -> io::Result<OwnedFd> {
        let (control, theirs) = wire::pair()?;
        wire::send(&self.socket, launch, &[theirs.as_fd()])?;
        Ok(control)
    }
}

fn executable() -> io::Result<PathBuf> {
    if entry::is_in_executable() {
        return Ok("/proc/self/exe".into());
    }
    std::env::var_os(BINARY).map(PathBuf::from).ok_or_else(|| {
        io::Error::other(format!(
            "fumehood is part of a shared library, and {BINARY} does not name its binary"
        ))
    })
}
