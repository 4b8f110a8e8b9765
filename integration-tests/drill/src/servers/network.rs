//! The proxies between the workers and the servers.

use test_kit::proxy::Proxy;

/// The workers are in two network zones, which fail independently.
pub(crate) const ZONE_COUNT: usize = 2;

/// Starts one proxy per zone to the server on `port`.
pub(super) fn start_proxies(port: u16) -> [Proxy; ZONE_COUNT] {
    std::array::from_fn(|_| Proxy::start(&format!("tcp://127.0.0.1:{port}")))
}
