//! Tests that are specific to Azure Service Bus.
//!
//! The conformance suite runs on the shared namespace. The other tests each start a stand-in in this
//! process, so they need no server.

mod access;
mod errors;
mod examples;
mod existing;
mod external_messages;
mod locks;
mod outages;
mod parked;
mod raw;
mod removal;
mod requests;
mod sending;
mod sessions;
mod subscriptions;
mod support;
mod topology;

use surebus_integration_tests::conformance;
use surebus_transport_asb::ServiceBus;

use crate::servers;

conformance!(
    #[ignore = "needs Service Bus or its stand-in: run scripts/test"]
    conformance,
    build_transport_factory().await,
    unsupported: [Exchanges],
);

/// Locks are short, so that the messages of a crashed bus are redelivered within the suite's
/// timeout.
async fn build_transport_factory() -> impl Fn() -> ServiceBus + use<> {
    let url = format!("{};LockDuration=10s", servers::asb::get_shared_url().await);
    move || ServiceBus::from_url(&url).unwrap()
}
