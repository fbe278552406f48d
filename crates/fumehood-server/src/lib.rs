//! The front ends of fumehood that serve other programs. Each sits on [`fumehood::Sandbox`] alone.
//!
//! This crate is internal and has no stable interface.

pub mod rpc;
