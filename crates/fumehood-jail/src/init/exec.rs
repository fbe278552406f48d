//! Starts one command.
//!
//! Its pipes and terminal are made here, inside the sandbox. So the guest owns them, which
//! `/dev/stdout` needs, and never holds a descriptor of the caller's.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Resource, Rlimit, getrlimit};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};

use crate::failure::{Context, Result, Stage};
use crate::protocol::{Spawn, Streams};
use crate::seccomp::Filter;
use crate::sys::{self, Solo};

const CHANNEL: i32 = 3;

/// Init's own out-of-memory score. It is raised around each fork, so that the kernel picks the workload
/// and never init. The child could not raise its own: until it executes, its `/proc` files are root's.
pub(super) struct OomScore {
    file: File,
    usual: Vec<u8>,
}

impl OomScore {
    pub(super) fn open() -> io::Result<Self> {
        let file = OpenOptions::new().read(true).write(true).open("/proc/self/oom_score_adj")?;
        let mut usual = [0; 8];
        let length = file.read_at(&mut usual, 0)?;
        Ok(Self { file, usual: usual[..length].to_vec() })
    }

    fn raised<T>(&self, fork: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.file.write_all_at(b"1000", 0)?;
        let forked = fork();
        // The command runs by now, so this cannot be allowed to fail the call.
        self.file.write_all_at(&self.usual, 0).ok();
        forked
    }
}

pub(super) struct Forker {
    solo: Solo,
    confinement: Option<(Filter, OomScore)>,
}

impl Forker {
    pub(super) fn unconfined(solo: Solo) -> Self {
        Self { solo, confinement: None }
    }

    pub(super) fn confined(solo: Solo, filter: Filter, oom_score: OomScore) -> Self {
        Self { solo, confinement: Some((filter, oom_score)) }
    }

    /// Forks the command with `tag` on it, and returns its id and the owner's ends of its streams.
    ///
    /// This does not wait for the `exec`, which a guest could delay for ever with `SIGSTOP`. The child
    /// reports a failure as a shell does, by a message and its exit code.
    pub(super) fn fork(&self, spawn: &Spawn, tag: u64) -> Result<(Pid, Vec<OwnedFd>)> {
        let cwd =
            rustix::fs::open(&spawn.cwd, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
                .at(Stage::WorkingDirectory, format_args!("enter {:?}", spawn.cwd))?;
        let ends = Ends::new(spawn).step("make the command's streams")?;
        let fork = || self.solo.fork(|| self.become_command(spawn, &ends.guest, &cwd, tag));
        let pid = match &self.confinement {
            Some((_, oom_score)) => oom_score.raised(fork),
            None => fork(),
        };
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
        rustix::process::setrlimit(
            Resource::Locks,
            Rlimit { current: Some(tag), ..getrlimit(Resource::Locks) },
        )?;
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
        self.confinement.as_ref().map_or(Ok(()), |(filter, _)| sys::install_filter(filter))
    }
}

/// Both sides of a command's streams: the guest's by descriptor number, the owner's as `Started` lists them.
#[derive(Default)]
struct Ends {
    guest: Vec<OwnedFd>,
    owner: Vec<OwnedFd>,
}

impl Ends {
    fn new(spawn: &Spawn) -> io::Result<Self> {
        let mut ends = Self::default();
        match spawn.streams {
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
        if spawn.channel {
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
