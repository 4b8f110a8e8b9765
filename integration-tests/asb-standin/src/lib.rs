//! A strict stand-in for Azure Service Bus: AMQP 1.0 and the ATOM management API, in memory and on
//! loopback. It is a test fixture, written from Microsoft's documentation and SDKs, and it has
//! never been compared with Azure itself. `docs/testing.md` lists what it enforces and assumes.
//!
//! ```
//! use asb_standin::{Config, Rights, StandIn};
//!
//! let server = StandIn::start(Config::default())?;
//! server.create_queue("billing");
//! let send_only = server.connection_string(Rights::SEND);
//! assert!(send_only.starts_with("Endpoint=sb://127.0.0.1:"));
//! assert_eq!(server.counts("billing").map(|counts| counts.active), Some(0));
//! # Ok::<(), std::io::Error>(())
//! ```

mod amqp;
mod atom;
mod auth;
mod clock;
mod config;
mod control;
mod error;
mod message;
mod namespace;
mod server;
mod service;

pub use auth::Rights;
pub use config::{Config, Ports};
pub use namespace::Counts;
pub use server::StandIn;
pub use service::Activity;
