//! Init confines itself, so that every command inherits the same namespaces, limits and Landlock domain.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use landlock::{
    ABI, Access as _, AccessFs, LandlockStatus, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope,
};
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid, getrlimit, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets, CpuSet};

use super::exec::{Forker, OomScore};
use super::watch::Watch;
use super::{HostUser, root};
use crate::failure::{Context, Failure, Result, Stage};
use crate::plan::{GUEST_ID, Plan};
use crate::protocol::Report;
use crate::seccomp::Filter;
use crate::sys::{self, Solo};
use crate::{Cgroups, seccomp};

/// The newest Landlock that these rules were written for. An older kernel enforces the part that it knows.
const LANDLOCK: ABI = ABI::V9;

/// Init as the guest's user, still with its capabilities, and with the start of its root.
pub(super) struct Housed {
    plan: Plan,
    user: HostUser,
    oom_score: OomScore,
    filter: Filter,
    root: Option<root::Root>,
}

pub(super) fn move_in(plan: Plan, user: HostUser, filter: Filter) -> Result<Housed> {
    rustix::system::sethostname(plan.hostname.as_bytes()).at(Stage::Namespaces, "set the host name")?;
    let oom_score = OomScore::open().step("open the out-of-memory score")?;
    become_guest(user).step("become the guest's user")?;
    let root = Some(root::begin(&plan, user)?);
    Ok(Housed { plan, user, oom_score, filter, root })
}

impl Housed {
    pub(super) fn furnish(mut self, trees: HashMap<usize, OwnedFd>) -> Result<Self> {
        self.root.take().map(|root| root::finish(root, &self.plan, trees)).transpose().map(|_| self)
    }

    /// `doors` are the `tasks` files of the cgroups that init is not in yet.
    pub(super) fn lock(
        self,
        solo: Solo,
        cgroups: &Cgroups,
        doors: Vec<OwnedFd>,
    ) -> Result<(Forker, Watch, Report)> {
        for door in doors {
            rustix::io::write(door, b"0").at(Stage::Limit, "join a cgroup")?;
        }
        solo.unshare(libc::CLONE_NEWCGROUP).at(Stage::Namespaces, "make a cgroup namespace")?;
        let pinned = limit(&self.plan, cgroups, self.user)?;
        drop_privileges().step("drop privileges")?;
        let landlock = restrict_files(&self.plan).map_err(io::Error::other).step("apply Landlock")?;
        sys::check_filters().step("use seccomp")?;

        let filter = if pinned { seccomp::filter(seccomp::Options { pinned }) } else { self.filter };
        let forker = Forker::confined(solo, filter, self.oom_score);
        Ok((forker, Watch::new(&self.plan.limits, cgroups), Report { landlock }))
    }
}

/// All that needs no plan, so that it can be done while the plan is made. Returns the usual filter.
pub(super) fn isolate(solo: Solo) -> Result<Filter> {
    solo.unshare(libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS)
        .at(Stage::Namespaces, "make a network namespace")?;
    let any = socket(AddressFamily::INET, SocketType::DGRAM, None).step("make a socket")?;
    sys::loopback_up(any.as_fd()).at(Stage::Namespaces, "bring up the loopback interface")?;
    empty_bounding_set().step("drop privileges")?;
    Ok(seccomp::filter(seccomp::Options::default()))
}

/// This bounds what a program can gain when it is executed, and takes nothing from us yet.
fn empty_bounding_set() -> rustix::io::Result<()> {
    // The kernel may know capabilities that we do not, and refuses the first that it does not know.
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(rustix::io::Errno::INVAL) => break,
            other => other?,
        }
    }
    Ok(())
}

/// Our capabilities survive this, because the namespace has no root user to lose them with.
fn become_guest(user: HostUser) -> rustix::io::Result<()> {
    let (uid, gid) = (Uid::from_raw(GUEST_ID), Gid::from_raw(GUEST_ID));
    if user == HostUser::Stranger {
        thread::set_thread_groups(&[])?;
    }
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    // Guests share our user, and this is what keeps them out of our memory and descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(())
}

/// Applies the limits that have no cgroup, and says whether the guest is pinned to some cores.
fn limit(plan: &Plan, cgroups: &Cgroups, user: HostUser) -> Result<bool> {
    let cap = |resource, most: u64| {
        let most = Some(getrlimit(resource).maximum.map_or(most, |hard| hard.min(most)));
        setrlimit(resource, Rlimit { current: most, maximum: most })
    };
    // One byte, unlike none, also keeps a dump from being piped to the host's crash handler.
    cap(Resource::Core, 1).step("turn off core dumps")?;
    if !cgroups.limit_processes() {
        if user == HostUser::RootWithoutRights {
            let cause = "there is no cgroup to do it, and RLIMIT_NPROC does not bind root";
            return Err(Failure::new(Stage::Limit, "limit processes", cause));
        }
        // The kernel counts per user namespace, and counts init.
        cap(Resource::Nproc, plan.limits.processes + 1).at(Stage::Limit, "limit processes")?;
    }
    let cpus = plan.limits.cpus.filter(|_| !cgroups.limit_cpu());
    cpus.map(pin).transpose().map(|pinned| pinned.is_some())
}

fn pin(cpus: f64) -> Result<()> {
    let step = format!("limit the guest to {cpus} CPUs");
    if cpus.fract() != 0.0 {
        return Err(Failure::new(Stage::Limit, step, "without a cgroup only whole cores can be given"));
    }
    let allowed = thread::sched_getaffinity(None).step(&step)?;
    // Starting from the core that the scheduler chose spreads sandboxes over the machine.
    let first = thread::sched_getcpu();
    let cores = (0..CpuSet::MAX_CPU).map(|offset| (first + offset) % CpuSet::MAX_CPU);
    let mut chosen = CpuSet::new();
    cores.filter(|&core| allowed.is_set(core)).take(cpus as usize).for_each(|core| chosen.set(core));
    thread::sched_setaffinity(None, &chosen).at(Stage::Limit, step)
}

fn drop_privileges() -> rustix::io::Result<()> {
    thread::set_no_new_privs(true)?;
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
}

/// A second wall behind the mounts. Returns the ABI in force.
fn restrict_files(plan: &Plan) -> std::result::Result<Option<u32>, Box<dyn std::error::Error + Send + Sync>> {
    let everything = AccessFs::from_all(LANDLOCK);
    // Without this right a guest still reaches its own sockets, but none that the host has made.
    let writing = everything & !AccessFs::ResolveUnix;
    let mut rules =
        Ruleset::default().handle_access(everything)?.scope(Scope::from_all(LANDLOCK))?.create()?;
    rules = rules.add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::from_read(LANDLOCK)))?;
    for entry in plan.root.iter().filter(|entry| entry.node.is_writable()) {
        match PathFd::new(&entry.path) {
            Ok(path) => rules = rules.add_rule(PathBeneath::new(path, writing))?,
            // It lies beneath something hidden.
            Err(_) if !entry.path.exists() => {}
            Err(error) => return Err(error.into()),
        }
    }
    if !supports_rename() {
        return Ok(None);
    }
    let status = rules.restrict_self()?;
    Ok(match status.landlock {
        LandlockStatus::Available { effective_abi, .. } if status.ruleset != RulesetStatus::NotEnforced => {
            Some(effective_abi.min(LANDLOCK) as u32)
        }
        _ => None,
    })
}

/// The first Landlock (Linux 5.13 to 5.18) refuses every rename between folders, which breaks git,
/// pip and compilers. There the mounts stand alone, and the report says so.
fn supports_rename() -> bool {
    use landlock::{CompatLevel, Compatible};
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::Refer).is_ok()
}
