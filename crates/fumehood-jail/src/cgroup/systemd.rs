//! Asks systemd for a cgroup. A login session's own belongs to root and holds the user's other programs.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

/// Moves the launcher into a new scope that is delegated to it, and says whether that worked.
pub(super) fn enter_scope() -> bool {
    let pid = std::process::id().to_string();
    let unit = format!("fumehood-{pid}.scope");
    let manager = if rustix::process::geteuid().is_root() { "--system" } else { "--user" };
    let accepted = Command::new("busctl")
        .args([manager, "--timeout=2", "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))", &unit, "fail"])
        .args([
            "3",
            "PIDs",
            "au",
            "1",
            &pid,
            "Delegate",
            "b",
            "true",
            "CollectMode",
            "s",
            "inactive-or-failed",
        ])
        .arg("0")
        .env_remove(crate::entry::MARKER)
        .stdin(Stdio::null())
        .status()
        .is_ok_and(|status| status.success());
    // The call only queues a job.
    let arrived = |_| {
        std::thread::sleep(Duration::from_millis(2));
        fs::read_to_string("/proc/self/cgroup").is_ok_and(|membership| membership.contains(&unit))
    };
    accepted && (0..500).any(arrived)
}
