//! Azure Service Bus: the stand-in, unless the environment selects a namespace or Microsoft's
//! emulator.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::LazyLock;

pub use asb_standin::{Config, Rights, StandIn};

use super::host::{get_cache_directory, read_env_var};
use super::{Certificates, Proxy, emulator};

/// The connection string of the namespace that all tests share, with the Manage right.
///
/// It may be an external namespace, so a test must not disrupt it, and should delete what it
/// creates.
pub async fn get_shared_url() -> String {
    static SHARED: LazyLock<StandIn> = LazyLock::new(|| StandIn::start(Config::default()).unwrap());
    match (read_env_var("SUREBUS_TEST_ASB"), read_env_var("ACCEPT_EULA")) {
        (Some(url), _) => url,
        (None, Some(accept_eula)) => emulator::url(accept_eula).await,
        (None, None) => SHARED.connection_string(Rights::MANAGE),
    }
}

/// An in-process stand-in for one test. [`StandIn`] provides fault injection and inspection.
pub struct DedicatedServer {
    server: StandIn,
    certificates: Certificates,
    directory: PathBuf,
}

impl DedicatedServer {
    pub fn start() -> Self {
        Self::start_with_config(Config::default())
    }

    pub fn start_with_config(config: Config) -> Self {
        let directory = get_cache_directory()
            .join(format!("dedicated/surebus-test-asb-{:016x}", fastrand::u64(..)));
        std::fs::create_dir_all(&directory).unwrap();
        let certificates = Certificates::issue(&directory, "client");
        let tls_pem = Some(certificates.server_pem.clone());
        Self {
            server: StandIn::start(Config { tls_pem, ..config }).unwrap(),
            certificates,
            directory,
        }
    }

    /// The connection string with the Manage right. Use `connection_string` for other rights.
    pub fn url(&self) -> String {
        self.connection_string(Rights::MANAGE)
    }

    /// The TLS connection string, for a client that trusts [`Certificates::ca`].
    pub fn tls_url(&self) -> String {
        self.tls_connection_string(Rights::MANAGE).unwrap()
    }

    /// Starts a proxy to the AMQP port, and returns it with a connection string that uses it.
    pub fn start_proxy(&self) -> (Proxy, String) {
        let direct_endpoint = format!("sb://127.0.0.1:{}", self.ports().amqp);
        let proxy = Proxy::start(&direct_endpoint);
        let url = self.url().replace(&direct_endpoint, &format!("sb://127.0.0.1:{}", proxy.port()));
        (proxy, url)
    }

    pub fn certificates(&self) -> &Certificates {
        &self.certificates
    }
}

impl Deref for DedicatedServer {
    type Target = StandIn;

    fn deref(&self) -> &StandIn {
        &self.server
    }
}

impl Drop for DedicatedServer {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.directory);
    }
}
