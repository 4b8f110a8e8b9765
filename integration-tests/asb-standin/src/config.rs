//! The startup configuration.

use std::net::Ipv4Addr;

/// The ports of the two protocols.
#[derive(Clone, Copy, Debug)]
pub struct Ports {
    /// For messaging.
    pub amqp: u16,
    /// For the management API.
    pub http: u16,
}

/// The configuration of a stand-in. The default is a Standard namespace on free ports.
#[derive(Clone, Debug)]
pub struct Config {
    /// The listen address. Only a container needs an address other than loopback.
    pub address: Ipv4Addr,
    /// The ports of the plaintext listeners. Zero selects a free port.
    pub ports: Ports,
    /// A private key and its certificate chain, in PEM. With it, two more listeners serve TLS.
    pub tls_pem: Option<String>,
    /// The maximum size of a message or batch, in bytes.
    pub max_message_size: usize,
    /// The maximum number of in-flight transfers per sender link.
    pub link_credit: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            address: Ipv4Addr::LOCALHOST,
            ports: Ports { amqp: 0, http: 0 },
            tls_pem: None,
            max_message_size: 256 * 1024,
            link_credit: 1000,
        }
    }
}
