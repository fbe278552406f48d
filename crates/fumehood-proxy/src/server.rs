//! The proxy of one sandbox: HTTP, CONNECT, and ports that are forwarded in.

use std::convert::Infallible;
use std::io::{self, Write};
use std::sync::Arc;

use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::forward::{self, MAX_HEAD, Response};
use crate::gate::{Failure, Gate};
use crate::host::{Host, Target};
use crate::journal::Journal;
use crate::listener::{Listener, serve_connections};
use crate::secrets::Swaps;
use crate::tls::Authority;
use crate::{Denial, Network, Rules, Secret, tunnel};

/// Each connection takes two of the host's descriptors, and its buffers. More wait in the backlog.
const MAX_CONNECTIONS: usize = 128;

/// What a proxy starts with.
pub struct Settings {
    /// The sandbox's id, for the audit log.
    pub sandbox: String,
    /// The first policy.
    pub rules: Rules,
    /// The secrets.
    pub secrets: Vec<Secret>,
    /// The certificates, in PEM, that a host which gets a secret is verified against.
    pub roots: String,
    /// Where the audit log goes.
    pub audit: Option<Box<dyn Write + Send>>,
    /// The world outside.
    pub network: Arc<dyn Network>,
}

pub(crate) struct Shared {
    pub(crate) gate: Gate,
    pub(crate) secrets: Vec<Secret>,
    pub(crate) authority: Option<Arc<Authority>>,
}

/// A proxy. It does nothing until one of its futures is polled, and all its connections end with those.
#[derive(Clone)]
pub struct Proxy(Arc<Shared>);

type Task = std::pin::Pin<Box<dyn Future<Output = ()> + Send>>;

/// The tasks of one connection. They count as that connection, and end with it.
#[derive(Clone)]
pub(crate) struct Scope(mpsc::UnboundedSender<Task>);

impl Scope {
    pub(crate) fn spawn(&self, task: impl Future + Send + 'static) {
        self.0.send(Box::pin(async { drop(task.await) })).ok();
    }

    async fn run<F: Future + Send + 'static>(first: impl FnOnce(Self) -> F) {
        let ((sender, mut spawned), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
        let scope = Self(sender);
        scope.spawn(first(scope.clone()));
        drop(scope);
        loop {
            tokio::select! {
                Some(task) = spawned.recv() => drop(tasks.spawn(task)),
                Some(_) = tasks.join_next() => {}
                else => return,
            }
        }
    }
}

pub(crate) fn http_server() -> hyper::server::conn::http1::Builder {
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .max_buf_size(MAX_HEAD)
        .preserve_header_case(true)
        .auto_date_header(false);
    builder
}

impl Proxy {
    /// Makes a certificate authority if there are secrets.
    pub fn new(Settings { sandbox, rules, secrets, roots, audit, network }: Settings) -> io::Result<Self> {
        let authority =
            (!secrets.is_empty()).then(|| Authority::new(&sandbox, roots).map(Arc::new)).transpose()?;
        let gate = Gate::new(Arc::new(rules), Journal::new(sandbox, audit), network);
        Ok(Self(Arc::new(Shared { gate, secrets, authority })))
    }

    /// A proxy for another sandbox, with the same secrets and authority, and the policy as it is now.
    pub fn fork(&self, sandbox: String, audit: Option<Box<dyn Write + Send>>) -> Self {
        let Shared { gate, secrets, authority } = &*self.0;
        let gate = Gate::new(self.rules(), Journal::new(sandbox, audit), gate.network.clone());
        Self(Arc::new(Shared { gate, secrets: secrets.clone(), authority: authority.clone() }))
    }

    /// The certificate, in PEM, that the guest must trust for the hosts that get a secret.
    pub fn authority(&self) -> Option<String> {
        self.0.authority.as_deref().map(Authority::certificate)
    }

    /// The policy in force.
    pub fn rules(&self) -> Arc<Rules> {
        self.0.gate.rules.borrow().clone()
    }

    /// Replaces the policy. Open connections that the new one does not allow are cut.
    pub fn set_rules(&self, rules: Rules) {
        self.0.gate.rules.send_replace(Arc::new(rules));
    }

    /// A point in time, for [`denied_since`](Self::denied_since).
    pub fn position(&self) -> u64 {
        self.0.gate.journal.position()
    }

    /// The distinct refusals since then, up to a bound.
    pub fn denied_since(&self, position: u64) -> Vec<Denial> {
        self.0.gate.journal.since(position)
    }

    /// Serves HTTP and CONNECT.
    pub async fn serve(self, listener: Listener) {
        let serve = |stream| {
            let proxy = self.clone();
            Scope::run(move |scope| {
                let service = hyper::service::service_fn(move |request| {
                    let answer = proxy.clone().answer(scope.clone(), request);
                    async { Ok::<_, Infallible>(answer.await.unwrap_or_else(Failure::into_response)) }
                });
                http_server().serve_connection(TokioIo::new(stream), service).with_upgrades()
            })
        };
        serve_connections(listener, MAX_CONNECTIONS, serve).await;
    }

    /// Connects whoever comes to this port of the host's own loopback, as long as the policy allows it.
    pub async fn forward(self, listener: Listener, port: u16) {
        let serve = |guest| {
            let (proxy, target) = (self.clone(), Target { host: Host::Name("localhost".into()), port });
            Scope::run(|scope| async move {
                let (gate, rules) = (&proxy.0.gate, proxy.0.gate.rules.subscribe());
                let Ok(passage) = gate.open("forward", "http", &target).await else { return };
                tokio::select! {
                    _ = tunnel::run(&proxy.0, &scope, target.clone(), true, (guest, passage.stream), Vec::new()) => {}
                    () = gate.revoked(rules, &target, None) => {}
                }
            })
        };
        serve_connections(listener, MAX_CONNECTIONS, serve).await;
    }

    async fn answer(self, scope: Scope, mut request: Request<Incoming>) -> Result<Response, Failure> {
        let is_connect = request.method() == Method::CONNECT;
        let target = match target(request.uri(), is_connect) {
            Ok(target) => target,
            Err(why) => {
                return Ok(forward::own(StatusCode::BAD_REQUEST, &format!("cannot use that host: {why}")));
            }
        };
        let (via, scheme) = if is_connect { ("CONNECT", "https") } else { ("HTTP", "http") };
        let rules = self.0.gate.rules.subscribe();
        let passage = self.0.gate.open(via, scheme, &target).await?;
        let peer = passage.peer();
        if is_connect {
            let host = passage.into_tunnel(&target).await?;
            scope.clone().spawn(async move {
                let upgraded =
                    hyper::upgrade::on(request).await.ok()?.downcast::<TokioIo<TcpStream>>().ok()?;
                let (streams, early) = ((upgraded.io.into_inner(), host), upgraded.read_buf.to_vec());
                tokio::select! {
                    _ = tunnel::run(&self.0, &scope, target.clone(), false, streams, early) => Some(()),
                    () = self.0.gate.revoked(rules, &target, peer) => None,
                }
            });
            return Ok(Response::new(Empty::new().map_err(|never| match never {}).boxed()));
        }

        // The server is told the host that was checked, whatever the guest wrote.
        let authority = if target.port == 80 { target.host.to_string() } else { target.to_string() };
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let origin = if passage.upstream.is_some() { format!("http://{authority}") } else { String::new() };
        *request.uri_mut() = format!("{origin}{path}").parse().map_err(io::Error::other)?;
        let headers = request.headers_mut();
        forward::strip_hop_headers(headers);
        headers.insert(header::HOST, HeaderValue::try_from(authority).map_err(io::Error::other)?);
        headers
            .extend(passage.upstream.flatten().map(|credentials| (header::PROXY_AUTHORIZATION, credentials)));
        // Without TLS, a secret may only go to this machine itself.
        let secrets = if target.host.is_loopback() {
            Swaps::toward(&self.0.secrets, &target)
        } else {
            Swaps::default()
        };

        // In a scope of its own, which ends if the host is no longer allowed.
        let (answer, answered) = tokio::sync::oneshot::channel();
        let exchange = Scope::run(|inner| async move {
            let relayed = async {
                forward::relay(
                    &mut forward::handshake(passage.stream, &inner).await?,
                    request,
                    &secrets,
                    &inner,
                )
                .await
            };
            let mut answer = answer;
            tokio::select! {
                response = relayed => drop(answer.send(response)),
                () = answer.closed() => {}
            }
        });
        scope.spawn(async move {
            tokio::select! {
                () = exchange => {}
                () = self.0.gate.revoked(rules, &target, peer) => {}
            }
        });
        let mut response =
            answered.await.map_err(|_| Failure::Unreachable("the policy has changed".into()))??;
        forward::strip_hop_headers(response.headers_mut());
        Ok(response)
    }
}

fn target(uri: &hyper::Uri, is_connect: bool) -> Result<Target, &'static str> {
    let authority = uri.authority().ok_or("this is a proxy, and the request names no host")?;
    if !is_connect && uri.scheme_str() != Some("http") {
        return Err("only http:// is fetched for a client; use CONNECT for the rest");
    }
    let has_port = !authority.as_str().ends_with(authority.host());
    let port = if has_port || is_connect { authority.port_u16() } else { Some(80) };
    Ok(Target {
        host: Host::parse(authority.host())?,
        port: port.filter(|&port| port != 0).ok_or("it has no valid port")?,
    })
}
