//! TLS for the hosts that get a secret. The authority's key exists only in this process's memory.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, client};

use crate::host::Host;

const DAY: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// The roots that the real hosts are verified against, in PEM.
    roots: String,
    verifier: OnceLock<Arc<ClientConfig>>,
}

#[expect(
    deprecated,
    reason = "it lacks post-quantum key exchange, but the other provider needs a large C build"
)]
fn provider() -> Arc<CryptoProvider> {
    tokio_rustls::rustls::crypto::ring::default_provider().into()
}

fn parameters(common_name: &str, names: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = (SystemTime::now() - DAY).into();
    parameters.not_after = (SystemTime::now() + 365 * DAY).into();
    Ok(parameters)
}

impl Authority {
    pub(crate) fn new(sandbox: &str, roots: String) -> io::Result<Self> {
        let issuer = || {
            let mut parameters = parameters(&format!("fumehood sandbox {sandbox}"), Vec::new())?;
            parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            CertifiedIssuer::self_signed(parameters, KeyPair::generate()?)
        };
        Ok(Self { issuer: issuer().map_err(io::Error::other)?, roots, verifier: OnceLock::new() })
    }

    pub(crate) fn certificate(&self) -> String {
        self.issuer.pem()
    }

    /// Stands in for `host`, toward the guest.
    pub(crate) fn acceptor(&self, host: &Host) -> io::Result<TlsAcceptor> {
        let config = || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            let (mut parameters, key) =
                (parameters("fumehood proxy", vec![host.bare()])?, KeyPair::generate()?);
            parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            // Python 3.13 and later insist on it.
            parameters.use_authority_key_identifier_extension = true;
            let chain = vec![parameters.signed_by(&key, &self.issuer)?.der().clone()];
            let builder =
                ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
            Ok(builder
                .with_no_client_auth()
                .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?)
        };
        Ok(Arc::new(config().map_err(io::Error::other)?).into())
    }

    /// Speaks TLS to the real `host`, which must prove who it is.
    pub(crate) async fn connect(
        &self,
        host: &Host,
        stream: TcpStream,
    ) -> io::Result<client::TlsStream<TcpStream>> {
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.map_err(io::Error::other)?;
        let config = self.verifier.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(self.roots.as_bytes()).flatten());
            Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
        });
        let name = ServerName::try_from(host.bare()).map_err(io::Error::other)?;
        TlsConnector::from(config.clone()).connect(name, stream).await
    }
}
