//! The messages between the owner, the launcher and init.
//!
//! Each [`Request`] carries a socket of its own for the reply. So requests need no ids, a slow one
//! holds up no other, and closing the socket cancels the work.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::plan::Confinement;
use crate::{Cgroups, Failure, Plan, raw_path};

/// What the owner asks of the launcher.
#[derive(Debug, Serialize, Deserialize)]
pub enum LauncherRequest {
    /// Start a sandbox, whose [`Record`](crate::ledger::Record) has this path. Carries init's end of the control
    /// socket, on which the launcher answers with [`Launched`] and then init with [`Ready`].
    Launch(#[serde(with = "raw_path")] PathBuf, Box<Launch>),
    /// Mount those of these guards that a running sandbox lacks. Carries what [`Request::Namespaces`] gave, and a
    /// socket. Answered by whether each guard was missing, or by a [`Failure`].
    Guard(Vec<crate::plan::Entry>),
    /// Mount anew all that this plan has, which is a running sandbox's staged folders and what lies in them. Carries the
    /// same. Answered by `()`, or by a [`Failure`].
    Remount(Box<Plan>),
    /// Keep the attached descriptor open until the owner has gone.
    Hold,
}

/// A sandbox to start.
#[derive(Debug, Serialize, Deserialize)]
pub enum Launch {
    /// A sandbox whose init is a child of the launcher.
    New(Confinement),
    /// A sandbox whose namespaces lie inside another's. The message also carries a socket whose other end went with
    /// [`Request::Nest`].
    Nested {
        /// Its confinement.
        plan: Plan,
        /// The folders whose contents are copied from the parent.
        copy: Vec<OsString>,
    },
}

impl Launch {
    /// Whether the sandbox's init is the first process of a PID namespace.
    pub fn has_namespaces(&self) -> bool {
        !matches!(self, Self::New(confinement) if confinement.plan().is_none())
    }
}

/// The start is under way. Carries the pidfd of the process to kill to cancel the start.
pub type Launched = Result<Cgroups, Failure>;

/// The sandbox is built. Carries init's pidfd.
pub type Ready = Result<Report, Failure>;

/// What init found that it could enforce.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Report {
    /// The Landlock ABI in force, if the kernel has Landlock.
    pub landlock: Option<u32>,
    /// Without namespaces: init cannot tell the guest's listeners, so it connects the guest to none.
    pub lacks_tcp_diag: bool,
    /// The sandbox's number in a [`Forwarded`].
    pub sandbox: u32,
    /// What could not be copied from the parent.
    pub unreadable: Unreadable,
}

/// What came of mounting a guard again.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Restored {
    /// Its mount was still there.
    InPlace,
    /// Its mount was missing.
    Mounted,
    /// Nothing lies at its path.
    Gone,
}

/// A guest's system call that init has left to the owner, who must [reply](crate::notify::reply). The message comes on
/// the control socket, and carries the seccomp listener.
#[derive(Debug, Serialize, Deserialize)]
pub struct Forwarded {
    /// The number of the guest's sandbox: this init's own, or a nested one.
    pub sandbox: u32,
    /// The notification's id.
    pub id: u64,
    /// What the guest asks for.
    pub call: ForwardedCall,
}

/// What a [`Forwarded`] asks for.
#[derive(Debug, Serialize, Deserialize)]
pub enum ForwardedCall {
    /// To allocate a part of a file.
    Allocate(Allocation),
    /// To rename `FILE.lock` over the mounted `FILE` that has this device and inode.
    Replace((u64, u64)),
    /// The guest has got a memfd. Needs no reply, and carries a descriptor for [`Request::CountMemoryFile`].
    MemoryFile,
}

/// A call of `fallocate`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Allocation {
    /// In bytes.
    pub length: u64,
    /// The device that the file is on.
    pub device: u64,
    /// The bytes that the file takes already.
    pub held: u64,
}

/// The files that a copy left out, because the guest cannot read them.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Unreadable {
    /// How many.
    pub count: u64,
    /// The paths of the first few.
    pub first: Vec<OsString>,
}

impl Unreadable {
    pub(crate) fn add(&mut self, path: &std::path::Path) {
        self.count += 1;
        self.first.extend((self.count <= 20).then(|| path.into()));
    }
}

/// A folder of the guest's, and its name in an archive.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Part {
    /// The name.
    pub name: String,
    /// The folder.
    #[serde(with = "raw_path")]
    pub path: PathBuf,
}

/// What the owner asks of init.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Started`]. The socket then carries [`JobRequest`]s and [`Event`]s. A user namespace for the command
    /// may be attached.
    Spawn(Spawn),
    /// Answered by a [`FileReply`] or an error number.
    File(#[serde(with = "raw_path")] PathBuf, FileCall),
    /// Answered by `()` with a new TCP socket of the sandbox's network, or by an error number.
    Socket {
        /// Whether it is for IPv6.
        v6: bool,
    },
    /// Without namespaces: have the guest's connections to a port come to the owner. Answered by `()`, and then for each
    /// connection by its peer's [`SocketAddr`](std::net::SocketAddr), with a listener on which to accept it.
    Relay {
        /// The port that the guest names.
        port: u16,
    },
    /// Without namespaces: answered by the address at which the guest listens on a port, if it does.
    FindListener {
        /// The port.
        port: u16,
    },
    /// Answered by [`Counters`].
    Counters,
    /// Answered by [`Usage`].
    Usage,
    /// Make a job for a process of the parent sandbox to fork into. Answered like [`Request::Spawn`] with piped output
    /// and a channel. The last descriptor is the handoff socket, for that process.
    Admit,
    /// Clone the init of a nested sandbox. The socket leads to the builder, and not to the owner. If another root is
    /// attached, files are copied from there.
    Nest,
    /// Stop every job until the socket is closed. Answered by some process names from the jobs with no channel.
    Freeze,
    /// Write folders to the attached file. Answered by [`Unreadable`] or a [`Failure`].
    Pack {
        /// The folders.
        parts: Vec<Part>,
        /// Paths in them to leave out.
        omit: Vec<OsString>,
        /// Whether a folder that lies too deep counts as unreadable, and is no failure.
        skip_deep: bool,
    },
    /// Fill these folders from the attached file. Answered by the names of the stored parts that match no folder, or by
    /// a [`Failure`].
    Unpack(Vec<Part>),
    /// Answered by a number that stays the same for as long as no guest's code runs and no file call changes a file,
    /// or by `None` while that code is running.
    Activity,
    /// Answered by `()` with the user and mount namespaces, and the root.
    Namespaces,
    /// Count the attached memfd against the memory limit. Answered by `()`.
    CountMemoryFile,
    /// Answered by the device and the bytes of each unlinked file that the guest holds open. An image's overlay is
    /// device 0.
    UnlinkedFiles,
    /// End the jobs that have written much. Answered by `()`.
    EndWriters,
    /// Kill every process of this sandbox, but none of a nested one. Answered by `()` once they are gone.
    EndAll,
    /// Like [`Request::EndAll`], and ignore later requests. Init stays only for the nested sandboxes.
    Retire,
}

/// A command to start. The command and its descendants make a *job*.
#[derive(Debug, Serialize, Deserialize)]
pub struct Spawn {
    /// The program, looked up on the `PATH` of `env`.
    pub program: OsString,
    /// Its arguments.
    pub args: Vec<OsString>,
    /// Its whole environment.
    pub env: Vec<(OsString, OsString)>,
    /// Its working directory.
    #[serde(with = "raw_path")]
    pub cwd: PathBuf,
    /// Its standard streams.
    pub streams: Streams,
    /// Whether the command gets a stream socket to the owner as descriptor 3.
    pub channel: bool,
    /// Whether the command gets the filter that allows `setns` into a nested sandbox, if the plan allows that.
    pub forkable: bool,
    /// On an image: whom it runs as, if not the sandbox's user.
    pub user: Option<crate::ids::User>,
}

/// How a command's standard streams are connected.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Streams {
    /// Standard output is a pipe.
    Pipes {
        /// A pipe, or else `/dev/null`.
        stdin: bool,
        /// A pipe of its own, or else that of standard output.
        stderr: bool,
    },
    /// All three are a new terminal, which is the command's controlling one.
    Terminal {
        /// Its height.
        rows: u16,
        /// Its width.
        columns: u16,
    },
}

/// The job runs, and this is its leader's pid. Carries the owner's ends of the streams that exist, in this order:
/// standard input, standard output (or the terminal), standard error, the channel.
pub type Started = Result<Option<i32>, Failure>;

/// What the owner asks of a job. Closing the socket is like [`JobRequest::KillIfRunning`].
#[derive(Debug, Serialize, Deserialize)]
pub enum JobRequest {
    /// Signal the job's first process, its *leader*, or the leader's process group.
    Signal {
        /// The signal's number.
        signal: i32,
        /// Whether the whole process group is signalled.
        group: bool,
    },
    /// Kill every process of the job.
    Kill,
    /// Kill every process of the job, unless the leader has already exited.
    KillIfRunning,
    /// Note the newest pid, for [`JobRequest::KillSinceMark`], and answer with [`Event::Marked`].
    Mark,
    /// Kill the processes that the leader has started since the mark.
    KillSinceMark {
        /// A pid to leave running.
        keep: Option<i32>,
    },
    /// Kill every process of the job but one, and answer with [`Event::Killed`].
    KillAllExcept {
        /// The pid to leave running.
        keep: Option<i32>,
    },
    /// Make this orphan of the job its leader, and wake it with `SIGUSR1`.
    Promote(i32),
}

/// What init reports of a job.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The leader has ended.
    Exited {
        /// Its status, as `wait` encodes it.
        status: i32,
        /// Whether the owner asked for the kill.
        killed_by_us: bool,
        /// The leader's `ru_maxrss`, in bytes.
        peak_memory: u64,
    },
    /// The names of some processes that [`JobRequest::KillAllExcept`] killed, other than the leader.
    Killed(Vec<String>),
    /// The mark has been taken.
    Marked,
    /// A process has entered through the handoff and is the leader, or this is why none has.
    Admitted(Result<(), String>),
}

/// One bounded step on a path, taken with the guest's view and rights.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileCall {
    /// Open a regular file for reading.
    Open,
    /// Open a folder for reading.
    OpenFolder,
    /// Open a regular file for writing, made if need be and not truncated.
    Create {
        /// The permission bits to set. With `None`, an existing file keeps its own.
        mode: Option<u32>,
    },
    /// Open an `O_TMPFILE` file in this folder.
    Temporary,
    /// Describe the file.
    Stat {
        /// Whether a final symbolic link is followed.
        follow: bool,
    },
    /// List some of a folder.
    List {
        /// Zero, or the `next` of the page before.
        from: u64,
    },
    /// Make a folder.
    MakeDir,
    /// Make a symbolic link with this target.
    Symlink(#[serde(with = "raw_path")] PathBuf),
    /// Remove anything but a folder.
    Unlink,
    /// Remove an empty folder.
    RemoveDir,
    /// Rename to this path.
    Rename(#[serde(with = "raw_path")] PathBuf),
}

/// The answer to a [`FileCall`].
#[derive(Debug, Serialize, Deserialize)]
pub enum FileReply {
    /// The call succeeded. For the opening calls this carries the descriptor.
    Done,
    /// What was to be opened is a FIFO, a socket or a device.
    NotRegular,
    /// A description.
    Stat(Stat),
    /// Some entries of a folder.
    Page {
        /// Their names and descriptions. Links are not followed.
        entries: Vec<(OsString, Stat)>,
        /// Where the next page starts, if there may be one.
        next: Option<u64>,
    },
}

/// What is known of a file.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stat {
    /// Its type and permission bits.
    pub mode: u32,
    /// Its device and inode.
    pub identity: (u64, u64),
    /// Its user and group.
    pub owner: (u32, u32),
    /// Its length in bytes.
    pub size: u64,
    /// When it was last written: seconds and nanoseconds since the epoch.
    pub modified: (i64, u32),
    /// The target, for a symbolic link.
    pub target: Option<OsString>,
}

/// What a sandbox's processes and scratch folders take now.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Usage {
    /// Processor time of the live processes and those that they have waited for, in milliseconds.
    pub cpu: u64,
    /// Bytes of memory, without files.
    pub memory: u64,
    /// Bytes used in the scratch folders, and their capacity.
    pub scratch: Option<(u64, u64)>,
}

/// Signs that the sandbox has run into a limit. The counts only grow.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Counters {
    /// Processes ended for want of memory.
    pub memory_kills: u64,
    /// Times that the process limit was reached.
    pub process_refusals: u64,
    /// Whether the scratch folders are full now.
    pub scratch_full: bool,
}
