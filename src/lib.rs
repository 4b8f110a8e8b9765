#![doc = include_str!("../README.md")]
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod connect;
#[cfg(feature = "testing")]
pub mod testing;

pub use connect::{Connect, transport_for};
#[cfg(feature = "claim-check")]
pub use surebus_claim_check::{Blobs, object_store};
pub use surebus_core::*;
pub use surebus_macros::Message;
#[cfg(feature = "postgres")]
pub use surebus_store_sql::PostgresStore;
#[cfg(feature = "sqlite")]
pub use surebus_store_sql::SqliteStore;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use surebus_store_sql::{self as sql, sqlx};
#[cfg(feature = "asb")]
pub use surebus_transport_asb::{ServiceBus, TokenCredential};
#[cfg(feature = "kafka")]
pub use surebus_transport_kafka::{Kafka, Token as KafkaToken};
#[cfg(feature = "memory")]
pub use surebus_transport_memory::Memory;
#[cfg(feature = "rabbitmq")]
pub use surebus_transport_rabbitmq::RabbitMq;

/// The items that most applications need: `use surebus::prelude::*`.
pub mod prelude {
    pub use crate::{
        Bus, BusBuilder, CircuitBreaker, ClaimCheck, Connect, Context, Endpoint, Fault, Filter,
        Handler, HandlerError, Inbox, KillSwitch, Message, Next, OrPermanent, Ordered, Outbox,
        Peer, RateLimit, Redelivery, Retry, SendOptions, Tx, shutdown_signal,
    };
}

/// Compiles and runs the code in the manual.
#[cfg(doctest)]
mod manual {
    #[cfg(feature = "claim-check")]
    #[doc = include_str!("../docs/claim-check.md")]
    struct ClaimCheck;
    #[doc = include_str!("../docs/cli.md")]
    struct Cli;
    #[doc = include_str!("../docs/concepts.md")]
    struct Concepts;
    #[doc = include_str!("../docs/configuration.md")]
    struct Configuration;
    #[cfg(feature = "postgres")]
    #[doc = include_str!("../docs/databases.md")]
    struct Databases;
    #[doc = include_str!("../docs/deploying.md")]
    struct Deploying;
    #[doc = include_str!("../docs/duplicates.md")]
    struct Duplicates;
    #[doc = include_str!("../docs/existing-systems.md")]
    struct ExistingSystems;
    #[cfg(feature = "sqlite")]
    #[doc = include_str!("../docs/inbox.md")]
    struct Inbox;
    #[cfg(feature = "kafka")]
    #[doc = include_str!("../docs/kafka.md")]
    struct Kafka;
    #[doc = include_str!("../docs/ladder.md")]
    struct Ladder;
    #[doc = include_str!("../docs/ordering.md")]
    struct Ordering;
    #[cfg(feature = "sqlite")]
    #[doc = include_str!("../docs/outbox.md")]
    struct Outbox;
    #[doc = include_str!("../docs/protection.md")]
    struct Protection;
    #[doc = include_str!("../docs/requests.md")]
    struct Requests;
    #[cfg(feature = "asb")]
    #[doc = include_str!("../docs/service-bus.md")]
    struct ServiceBus;
    #[doc = include_str!("../docs/telemetry.md")]
    struct Telemetry;
    #[doc = include_str!("../docs/writing-a-transport.md")]
    struct WritingATransport;
}
