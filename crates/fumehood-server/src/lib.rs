//! The front ends of fumehood that serve other programs. Each sits on [`fumehood::Sandbox`] alone.
//!
//! This crate is internal and has no stable interface.

pub mod rpc;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock here guards a state that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
