//! Starts one command.
//!
//! Its pipes and terminal are made here, inside the sandbox. So the guest owns them, which
//! `/dev/stdout` needs, and never holds a descriptor of the caller's.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};

use super::processes;
use crate::failure::{Context, Result, Stage};
use crate::protocol::{Spawn, Streams};
use crate::seccomp::{self, Filter, Options};
use crate::sys::{self, Solo};

const CHANNEL: i32 = 3;

/// What confines a command beyond what it inherits from init.
#[derive(Default)]
pub(super) struct Walls {
    /// The usual filter, and the one for a command that may fork into a nested sandbox.
    pub(super) filters: [OnceCell<Filter>; 2],
    /// Whether any may.
    pub(super) forkable: bool,
    /// Whether the CPU limit rests on affinity.
    pub(super) pinned: bool,
    /// The Landlock rules that a nested init's inherited ones lack. Init stays outside them, to be able to
    /// examine a process that applied them on its way in.
    pub(super) ruleset: Option<OwnedFd>,
    /// The ways into a nested sandbox's cgroups.
    pub(super) cgroups: Vec<OwnedFd>,
}

impl Walls {
    pub(super) fn filter(&self, forkable: bool) -> &Filter {
        let forkable = forkable && self.forkable;
        self.filters[usize::from(forkable)]
            .get_or_init(|| seccomp::filter(Options { pinned: self.pinned, forkable }))
    }
}

pub(super) struct Forker {
    pub(super) solo: Solo,
    pub(super) walls: Option<Walls>,
}

/// Takes a child that has stopped for us, and lets it go on as the out-of-memory killer's first choice, so
/// that init never is. Until it executes a program its files in `/proc` are root's, so this is the first chance.
pub(super) fn send_off(pid: Pid, signal: i32) {
    std::fs::write(format!("/proc/{}/oom_score_adj", pid.as_raw_nonzero()), "1000").ok();
    sys::release(pid, if signal == libc::SIGTRAP { 0 } else { signal }).ok();
}

impl Forker {
    /// Forks the command with `tag` on it, and returns its id and the owner's ends of its streams.
    ///
    /// This does not wait for the `exec`, which a guest could delay for ever with `SIGSTOP`. The child
    /// reports a failure as a shell does, by a message and its exit code.
    pub(super) fn fork(&self, spawn: &Spawn, tag: u64) -> Result<(Pid, Vec<OwnedFd>)> {
        let cwd =
            rustix::fs::open(&spawn.cwd, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
                .at(Stage::WorkingDirectory, format_args!("enter {:?}", spawn.cwd))?;
        let ends = Ends::new(spawn.streams, spawn.channel).step("make the command's streams")?;
        let pid = self.solo.fork(|| self.become_command(spawn, &ends.guest, &cwd, tag));
        Ok((pid.at(Stage::Fork, "start a process")?, ends.owner))
    }

    fn become_command(&self, spawn: &Spawn, ends: &[OwnedFd], cwd: &OwnedFd, tag: u64) -> i32 {
        let (code, error) = match self.prepare(spawn, ends, cwd, tag) {
            Ok(()) => {
                let env = spawn.env.iter().map(|(name, value)| (name, value));
                let error = Command::new(&spawn.program).args(&spawn.args).env_clear().envs(env).exec();
                (if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }, error)
            }
            Err(error) => (125, error),
        };
        let cause = if code == 127 { "command not found".to_owned() } else { error.to_string() };
        writeln!(io::stderr(), "fumehood: {}: {cause}", spawn.program.display()).ok();
        code
    }

    fn prepare(&self, spawn: &Spawn, ends: &[OwnedFd], cwd: &OwnedFd, tag: u64) -> io::Result<()> {
        processes::set_tag(None, tag)?;
        if let Some(ruleset) = self.walls.as_ref().and_then(|walls| walls.ruleset.as_ref()) {
            sys::restrict(ruleset.as_fd())?;
        }
        rustix::process::setsid()?;
        rustix::process::fchdir(cwd)?;
        for (number, end) in (0..).zip(ends) {
            self.solo.place(end.as_fd(), number)?;
        }
        self.solo.close_others(if spawn.channel { &[CHANNEL] } else { &[] })?;
        if let Streams::Terminal { .. } = spawn.streams {
            rustix::process::ioctl_tiocsctty(io::stdin())?;
        }
        sys::unblock_signals();
        let Some(walls) = &self.walls else { return Ok(()) };
        // This fails under a debugger, or where the host forbids tracing. The killer then goes by size alone.
        sys::stop_at_exec().ok();
        sys::install_filter(walls.filter(spawn.forkable))
    }
}

/// Both sides of a command's streams: the guest's by descriptor number, the owner's as `Started` lists them.
#[derive(Default)]
pub(super) struct Ends {
    pub(super) guest: Vec<OwnedFd>,
    pub(super) owner: Vec<OwnedFd>,
}

impl Ends {
    pub(super) fn new(streams: Streams, channel: bool) -> io::Result<Self> {
        let mut ends = Self::default();
        match streams {
            Streams::Pipes { stdin, stderr } => {
                if stdin {
                    let (reader, writer) = io::pipe()?;
                    ends.add(reader, writer);
                } else {
                    ends.guest.push(File::open("/dev/null")?.into());
                }
                ends.add_output()?;
                if stderr { ends.add_output() } else { ends.repeat() }?;
            }
            Streams::Terminal { rows, columns } => {
                let (terminal, master) = open_terminal(rows, columns)?;
                ends.add(terminal, master);
                ends.repeat()?;
                ends.repeat()?;
            }
        }
        if channel {
            let (guest, owner) = UnixStream::pair()?;
            ends.add(guest, owner);
        }
        Ok(ends)
    }

    fn add(&mut self, guest: impl Into<OwnedFd>, owner: impl Into<OwnedFd>) {
        self.guest.push(guest.into());
        self.owner.push(owner.into());
    }

    fn add_output(&mut self) -> io::Result<()> {
        io::pipe().map(|(reader, writer)| self.add(writer, reader))
    }

    /// Makes the guest's next descriptor the same as its last.
    fn repeat(&mut self) -> io::Result<()> {
        let again = self.guest.last().map(OwnedFd::try_clone).transpose()?;
        self.guest.extend(again);
        Ok(())
    }
}

fn open_terminal(rows: u16, columns: u16) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let terminal = pty::ioctl_tiocgptpeer(&master, flags)?;
    termios::tcsetwinsize(&master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?;
    let mut modes = termios::tcgetattr(&terminal)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&terminal, OptionalActions::Now, &modes)?;
    Ok((terminal, master))
}
