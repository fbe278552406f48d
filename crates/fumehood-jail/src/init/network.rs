//! Gives init a network of its own, which has only a loopback interface.
//!
//! That takes half as long as the root. So an init that has no head start builds its root first, and the
//! launcher, if it has nothing else to do, makes the network meanwhile.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, SocketType, socket};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::failure::{Context, Result, Stage};
use crate::sys::{self, Solo};

/// Moves this process into the network that was made for it, or else into a new one.
pub(super) fn enter(solo: Solo, made: Option<OwnedFd>) -> Result<()> {
    let step = "make a network namespace";
    match made {
        Some(made) => move_into_link_name_space(made.as_fd(), Some(LinkNameSpaceType::Network))
            .at(Stage::Namespaces, step),
        None => solo.unshare(libc::CLONE_NEWNET).at(Stage::Namespaces, step).and_then(|()| loopback()),
    }
}

/// The launcher's part: a network that belongs to an init's `user` namespace. Without one, init makes its own, and
/// reports what is wrong.
pub(crate) fn make_for(solo: Solo, user: BorrowedFd<'_>) -> Option<OwnedFd> {
    let make = || {
        move_into_link_name_space(user, Some(LinkNameSpaceType::User)).ok()?;
        solo.unshare(libc::CLONE_NEWNET).and_then(|()| raise_loopback()).ok()?;
        File::open("/proc/self/ns/net").ok().map(OwnedFd::from)
    };
    solo.stand_in(make).ok().flatten()
}

pub(super) fn loopback() -> Result<()> {
    raise_loopback().at(Stage::Namespaces, "bring up the loopback interface")
}

fn raise_loopback() -> io::Result<()> {
    sys::loopback_up(socket(AddressFamily::INET, SocketType::DGRAM, None)?.as_fd())
}
