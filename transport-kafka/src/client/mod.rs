//! Kafka operations that provisioning, sending, receiving and administration share, with the
//! workarounds for librdkafka.

pub(crate) mod admin_requests;
pub(crate) mod checkpoints;
pub(crate) mod commit_metadata;
pub(crate) mod consumer;
pub(crate) mod metadata;
pub(crate) mod offsets;
pub(crate) mod positions;
pub(crate) mod producer;
pub(crate) mod propagation;
pub(crate) mod reader;
pub(crate) mod topic_settings;
