//! A private certificate authority, generated for each server.

use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};

/// PEM files, with keys in PKCS #8. The server's certificate is for `localhost` and `127.0.0.1`.
pub struct Certificates {
    pub ca: PathBuf,
    pub client_cert: PathBuf,
    pub client_key: PathBuf,
    pub(super) ca_pem: String,
    /// The server's key, followed by its certificate.
    pub(super) server_pem: String,
}

impl Certificates {
    pub(super) fn issue(directory: &Path, client_name: &str) -> Self {
        let mut ca = build_params("surebus test CA", &[]);
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();

        let issue_leaf = |name, hosts, purpose| {
            let mut params = build_params(name, hosts);
            params.extended_key_usages = vec![purpose];
            params.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate().unwrap();
            (params.signed_by(&key, &ca).unwrap().pem(), key.serialize_pem())
        };
        let (server_cert, server_key) = issue_leaf(
            "localhost",
            &["localhost", "127.0.0.1"],
            ExtendedKeyUsagePurpose::ServerAuth,
        );
        let (client_cert, client_key) =
            issue_leaf(client_name, &[], ExtendedKeyUsagePurpose::ClientAuth);

        let write_pem = |name, pem: &str| {
            let path = directory.join(name);
            std::fs::write(&path, pem).unwrap();
            path
        };
        Self {
            ca: write_pem("ca.pem", &ca.pem()),
            client_cert: write_pem("client.pem", &client_cert),
            client_key: write_pem("client.key", &client_key),
            ca_pem: ca.pem(),
            server_pem: server_key + &server_cert,
        }
    }
}

fn build_params(common_name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(hosts).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}
