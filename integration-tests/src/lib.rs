//! The conformance suite that every surebus transport passes.
//!
//! [`conformance!`] generates one `#[test]` for each case. It takes a name for their module, an
//! expression that evaluates to a factory of transports, and every
//! [`Capability`](surebus::Capability) that the transport lacks:
//!
//! ```
//! # use surebus_transport_memory::Memory;
//! surebus_integration_tests::conformance!(
//!     memory,
//!     {
//!         let broker = Memory::new();
//!         move || broker.clone()
//!     },
//!     unsupported: [Durability, Attaching, AttachingQueues, Exchanges],
//! );
//! # fn main() {}
//! ```
//!
//! The expression is evaluated once for each test, and may `.await`. Each call of the factory returns
//! a new transport to the same broker. Attributes before the name, such as `#[ignore]`, apply to every
//! supported case.
//!
//! A case that requires an unsupported capability is ignored, with that capability as the reason. Its
//! path ends in `::unsupported_by_transport`, and it fails if it is forced to run, so combine
//! `--include-ignored` with `--skip ::unsupported_by_transport`. One case checks that `unsupported`
//! matches the transport's [`Capabilities`](surebus::Capabilities), and that start-up refuses each.
//!
//! Each test puts its names under a random prefix and removes its topology, even when it fails, so
//! tests can share a broker.

#[doc(hidden)]
#[path = "blob_contract.rs"]
pub mod __blob_contract;
#[deny(dead_code, reason = "a case that is missing from the list would never run")]
mod cases;
mod harness;
mod list;
mod macros;
#[doc(hidden)]
pub mod stores;

use list::find;

pub use harness::{assert_contains_all, wait_for_value, wait_until, with_timeout};

#[doc(hidden)]
pub use {harness::run as __run, list::case as __case, surebus::Capability as __Capability};
