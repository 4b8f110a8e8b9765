//! The clients that a bus shares, their threads, and the connection status.

mod batch_limits;
mod callbacks;
mod clients;
mod delivery_reports;
mod partitioner;
mod pending_send;
mod probe;
mod producer_state;
mod retry;
mod threads;
mod topic_lookups;

pub(crate) use callbacks::{ClientCallbacks, ErrorListener, create_client};
pub(crate) use clients::{Clients, KafkaAdminClient, KafkaProducer};
pub(crate) use pending_send::PendingSend;
pub(crate) use probe::PROBE_TOPIC;
pub(crate) use retry::{REQUEST_TIMEOUT, retry_blocking};
pub(crate) use threads::DropOnThread;
