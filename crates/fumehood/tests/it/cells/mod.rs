//! The interpreters.

mod abuse;
mod bash;
mod javascript;
mod python;
mod restricted;
mod standby;
mod stopping;
