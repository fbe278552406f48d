//! The certificate authorities that a guest trusts: the host's, the extra ones, and the proxy's own.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::backend::Files;
use crate::{Error, Result, files};

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Between them these reach OpenSSL, curl, git, pip, uv, requests, httpx, Node, npm and the AWS tools.
const VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile",
    "AWS_CA_BUNDLE",
];

/// The certificates in a PEM file and nothing else, since a private key may lie beside them.
fn certificates(bytes: &[u8]) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let bodies = text.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
    bodies
        .filter(|body| !body.contains('-'))
        .map(|body| format!("{BEGIN}{}{END}\n", body.replace('\r', "")))
        .collect()
}

pub(super) fn roots(extra: &[PathBuf]) -> Result<String> {
    let mut candidates = std::env::var_os("SSL_CERT_FILE")
        .map(PathBuf::from)
        .into_iter()
        .chain(SYSTEM_BUNDLES.map(PathBuf::from));
    let mut roots = certificates(&candidates.find_map(|path| std::fs::read(path).ok()).unwrap_or_default());
    for path in extra {
        let refuse = |cause: String| {
            Error::config(
                format_args!("use {} as ca_certs", path.display()),
                cause,
                "name a file of PEM certificates",
            )
            .with_path(path)
        };
        let found = certificates(&std::fs::read(path).map_err(|error| refuse(error.to_string()))?);
        roots += Some(&found)
            .filter(|found| !found.is_empty())
            .ok_or_else(|| refuse("it holds no PEM certificate".into()))?;
    }
    Ok(roots)
}

/// Puts the bundle in the sandbox, and returns the variables that point at it.
pub(super) async fn install(
    guest: &dyn Files,
    folder: &Path,
    bundle: &str,
) -> Result<[(&'static str, OsString); 8]> {
    let path = folder.join("ca-bundle.pem");
    files::put(guest, &path, bundle.as_bytes(), None).await?;
    Ok(VARIABLES.map(|name| (name, path.clone().into())))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_certificates_are_taken_from_a_file() {
        let file = "\u{feff}-----BEGIN CERTIFICATE-----\r\nAA\r\n-----END CERTIFICATE-----\r\n-----BEGIN KEY-----\r\nBB\r\n-----END KEY-----";
        assert_eq!(
            super::certificates(file.as_bytes()),
            "-----BEGIN CERTIFICATE-----\nAA\n-----END CERTIFICATE-----\n"
        );
    }
}
