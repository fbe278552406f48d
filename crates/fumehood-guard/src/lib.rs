//! The files in a workspace that the host runs without being asked: git's config, hooks and pointers, and the
//! settings of editors and agents. This crate calls them *triggers*.
//!
//! It is internal and has no stable interface: depend on `fumehood`.
//!
//! A trigger that exists when a sandbox starts is mounted read-only. No mount can guard a name that does not exist
//! yet, so a *sweep* finds the new ones and renames them. The library sweeps while it lives, and the launcher does
//! if the library's process is killed, which is why this is a crate of its own.
#![cfg(target_os = "linux")]

pub mod config;
pub mod harmless;
mod index;
mod scope;
mod sweep;
mod triggers;
pub mod walk;

pub use self::index::{Gitlinks, IndexEntry, MAX_INDEX, read_index};
pub use self::scope::Scope;
pub use self::sweep::{Identity, Swept, TICK, create_beside, identity, set_aside};
pub use self::triggers::{Kind, Trigger, c_path, git_dir_of, in_folder, is_git_dir, read_pointer};

#[cfg(feature = "_fuzz")]
#[doc(hidden)]
#[expect(clippy::type_complexity, reason = "a name and a function")]
pub const DECODERS: &[(&str, fn(&[u8]))] = &[("git-config", config::fuzz), ("git-index", index::fuzz)];
