//! Who decides which hosts a guest may reach.

use std::fmt;

use crate::{HostPattern, InvalidHost};

/// Decides which hosts a guest may reach, besides those in `allow_hosts`.
///
/// It is asked before any name is looked up. Whatever it says, an address that is private, link-local or
/// loopback is reached only if an [`AllowList`] or `allow_hosts` names that address.
pub trait NetworkPolicy: Send + Sync + 'static {
    /// Whether this request may go ahead.
    fn check(&self, request: &DomainRequest) -> impl Future<Output = bool> + Send;

    /// The entries that say all that this policy would, if there are such.
    #[doc(hidden)]
    fn entries(&self) -> Option<Vec<HostPattern>> {
        None
    }

    /// Whether the caller asked for it, so that a provider which cannot enforce it must refuse.
    #[doc(hidden)]
    fn is_set(&self) -> bool {
        true
    }
}

/// `None` is the same as giving no policy.
impl<P: NetworkPolicy> NetworkPolicy for Option<P> {
    async fn check(&self, request: &DomainRequest) -> bool {
        match self {
            Some(policy) => policy.check(request).await,
            None => false,
        }
    }

    fn entries(&self) -> Option<Vec<HostPattern>> {
        self.as_ref().map_or(Some(Vec::new()), P::entries)
    }

    fn is_set(&self) -> bool {
        self.as_ref().is_some_and(P::is_set)
    }
}

/// A connection that a guest wants to make.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DomainRequest {
    pub(crate) target: crate::host::Target,
    pub(crate) host: String,
}

impl DomainRequest {
    /// An address, or a name in lower-case ASCII without a final dot.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.target.port
    }
}

/// Allows nothing.
#[derive(Debug, Clone, Copy, Default)]
pub struct DenyAll;

impl NetworkPolicy for DenyAll {
    async fn check(&self, _: &DomainRequest) -> bool {
        false
    }

    fn entries(&self) -> Option<Vec<HostPattern>> {
        Some(Vec::new())
    }
}

/// Allows any public address.
#[derive(Debug, Clone, Copy, Default)]
pub struct AllowAll;

impl NetworkPolicy for AllowAll {
    async fn check(&self, request: &DomainRequest) -> bool {
        HostPattern::ANY.names(&request.target)
    }

    fn entries(&self) -> Option<Vec<HostPattern>> {
        Some(vec![HostPattern::ANY])
    }
}

/// Allows the hosts that its entries name. An empty one allows none.
#[derive(Debug, Clone, Default)]
pub struct AllowList(Vec<HostPattern>);

impl AllowList {
    /// Each entry is a [`HostPattern`].
    pub fn new(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, InvalidHost> {
        entries.into_iter().map(|entry| entry.as_ref().parse()).collect()
    }
}

impl FromIterator<HostPattern> for AllowList {
    fn from_iter<I: IntoIterator<Item = HostPattern>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}

impl NetworkPolicy for AllowList {
    async fn check(&self, request: &DomainRequest) -> bool {
        self.0.iter().any(|entry| entry.names(&request.target))
    }

    fn entries(&self) -> Option<Vec<HostPattern>> {
        Some(self.0.clone())
    }
}

/// Asks an async closure. One that panics has refused.
#[derive(Clone)]
pub struct CustomPolicy<F>(F);

impl<F, Decision> CustomPolicy<F>
where
    F: Fn(DomainRequest) -> Decision + Send + Sync + 'static,
    Decision: Future<Output = bool> + Send,
{
    /// `decide` is called for each connection.
    pub fn new(decide: F) -> Self {
        Self(decide)
    }
}

impl<F, Decision> NetworkPolicy for CustomPolicy<F>
where
    F: Fn(DomainRequest) -> Decision + Send + Sync + 'static,
    Decision: Future<Output = bool> + Send,
{
    fn check(&self, request: &DomainRequest) -> impl Future<Output = bool> + Send {
        self.0(request.clone())
    }
}

impl<F> fmt::Debug for CustomPolicy<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CustomPolicy")
    }
}
