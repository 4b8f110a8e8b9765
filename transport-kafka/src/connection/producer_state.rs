//! The state that the producer's callbacks maintain, and the status that follows from it.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, Ordering},
};

use parking_lot::{Mutex, RwLock};
use rdkafka::error::RDKafkaErrorCode as Code;
use surebus_core::transport::{Status, TransportError};
use tokio::sync::watch;

use super::{batch_limits::BatchLimits, callbacks::ErrorListener, partitioner::BusPartitioner};
use crate::error::build_connection_error;

pub(crate) struct ProducerState {
    /// The topics that existed at their last lookup.
    pub(crate) known_topics: RwLock<HashSet<String>>,
    pub(crate) partitioner: BusPartitioner,
    pub(crate) batch_limits: BatchLimits,
    status: watch::Sender<Status>,
    /// Whether another producer has replaced this one, and now owns the status.
    is_replaced: AtomicBool,
    /// Why the last connection failed. `AllBrokersDown` itself gives no cause.
    connection_error: Mutex<Option<(Code, String)>>,
}

impl ErrorListener for ProducerState {
    fn on_error(&self, code: Code, reason: &str) {
        let mut connection_error = self.connection_error.lock();
        if code != Code::AllBrokersDown || connection_error.is_none() {
            *connection_error = Some((code, reason.to_owned()));
        }
        drop(connection_error);
        if code == Code::AllBrokersDown {
            self.set_down(self.connection_error().to_string());
        }
    }
}

impl ProducerState {
    pub(super) fn new(status: watch::Sender<Status>) -> Self {
        Self {
            known_topics: RwLock::default(),
            partitioner: BusPartitioner::default(),
            batch_limits: BatchLimits::default(),
            status,
            is_replaced: AtomicBool::new(false),
            connection_error: Mutex::default(),
        }
    }

    pub(super) fn connection_error(&self) -> TransportError {
        match &*self.connection_error.lock() {
            Some((code, reason)) => build_connection_error(*code, reason),
            None => build_connection_error(Code::OperationTimedOut, "no broker responds"),
        }
    }

    pub(super) fn clear_connection_error(&self) {
        *self.connection_error.lock() = None;
    }

    pub(super) fn mark_replaced(&self) {
        self.is_replaced.store(true, Ordering::Relaxed);
    }

    /// Only a fatal error and the loss of every broker change the status. The failure of one topic
    /// or partition must not stop the sends to the others.
    pub(super) fn report_fatal_error(&self, fatal_error: Option<(Code, String)>) {
        let is_down = matches!(*self.status.borrow(), Status::Down(_));
        if let Some((code, reason)) = fatal_error.filter(|_| !is_down) {
            self.set_down(format!(
                "the Kafka producer had the fatal error {code}, and is being replaced: {reason}"
            ));
        }
    }

    fn set_down(&self, cause: String) {
        // A broker may restart without its data.
        self.known_topics.write().clear();
        if !self.is_replaced.load(Ordering::Relaxed) {
            self.status.send_replace(Status::Down(cause));
        }
    }
}
