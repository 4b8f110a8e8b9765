//! The TLS configuration that the AMQP and HTTP clients share.

use std::sync::Arc;

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use rustls_platform_verifier::BuilderVerifierExt;
use surebus_core::Error;

use crate::config::Config;

/// Trusts the system's root certificates, or only those in `cacertfile`.
pub(crate) fn build_tls_config(config: &Config) -> Result<ClientConfig, Error> {
    let map_error = |error| Error::Config(format!("cannot set up TLS for Service Bus: {error}"));
    #[allow(deprecated, reason = "the other provider would be a second one in the build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(map_error)?;
    if config.ca_file.is_none() && !config.is_emulator {
        return Ok(builder.with_platform_verifier().map_err(map_error)?.with_no_client_auth());
    }
    let mut roots = RootCertStore::empty();
    if let Some(path) = &config.ca_file {
        let to_read_error = |cause: &dyn std::fmt::Display| {
            Error::Config(format!("cannot read the PEM file {path:?}: {cause}"))
        };
        for certificate in
            CertificateDer::pem_file_iter(path).map_err(|error| to_read_error(&error))?
        {
            roots
                .add(certificate.map_err(|error| to_read_error(&error))?)
                .map_err(|error| to_read_error(&error))?;
        }
        if roots.is_empty() {
            return Err(to_read_error(&"the file contains no certificate"));
        }
    }
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}
