//! The network policies of fumehood.

/// Decides which hosts a guest may reach.
pub trait NetworkPolicy: Send + Sync + 'static {}

/// No host may be reached.
#[derive(Debug, Clone, Copy, Default)]
pub struct DenyAll;

impl NetworkPolicy for DenyAll {}
