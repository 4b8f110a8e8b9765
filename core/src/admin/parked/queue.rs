//! The operations on one queue of parked messages.

use std::{fmt, ops::ControlFlow};

use super::{
    filter::Filter,
    message::ParkedMessage,
    purge,
    replay::{Replay, ReplayOptions, Replayer},
    scan::{FilteredScan, Progress, Watcher},
};
use crate::{
    error::Error,
    message::Name,
    runtime::call_broker,
    send::Producer,
    transport::{QueueKind, Route, ScanOptions},
};

/// The `_error`, `_skipped` or `_fault` destination of one endpoint.
///
/// Each operation covers only what was parked when it started, so a replay terminates even if its
/// messages fail again. The endpoint need not be declared on this bus.
#[must_use]
pub struct Parked<'a> {
    producer: &'a Producer,
    endpoint: &'a str,
    queue: QueueKind,
    watcher: Option<&'a Watcher<'a>>,
}

impl<'a> Parked<'a> {
    pub(crate) fn new(producer: &'a Producer, endpoint: &'a str, queue: QueueKind) -> Self {
        Self { producer, endpoint, queue, watcher: None }
    }

    /// Calls `watcher` with the progress of each operation, before every message and at the end.
    ///
    /// If it returns `Break`, the operation takes no more messages and finishes cleanly. Dropping
    /// the operation's future loses nothing either, but can leave duplicates, and on some brokers
    /// changes the order.
    pub fn watched(
        self,
        watcher: &'a (impl Fn(Progress) -> ControlFlow<()> + Send + Sync),
    ) -> Self {
        Self { watcher: Some(watcher), ..self }
    }

    /// Returns the number of messages.
    pub async fn count(&self) -> Result<u64, Error> {
        let endpoint = Name::new(self.endpoint)?;
        Ok(call_broker(self.producer.broker.admin().count_messages(&endpoint, self.queue)).await?)
    }

    /// Returns the messages that match. They stay in the queue, in their order.
    pub async fn browse(&self, filter: &Filter) -> Result<Vec<ParkedMessage>, Error> {
        let mut messages = Vec::new();
        self.for_each(filter, |message| messages.push(message)).await?;
        Ok(messages)
    }

    /// Like [`browse`](Self::browse), without holding them all in memory. Returns the number of
    /// matches.
    pub async fn for_each(
        &self,
        filter: &Filter,
        mut visit: impl FnMut(ParkedMessage),
    ) -> Result<u64, Error> {
        let mut scan = self.open_scan(filter, true).await?;
        while let Some((message, _delivery)) = scan.next().await? {
            visit(message);
        }
        Ok(scan.finish().await?)
    }

    /// Like [`for_each`](Self::for_each), with an async visitor whose error ends the scan.
    pub async fn try_for_each<E: From<Error>>(
        &self,
        filter: &Filter,
        mut visit: impl AsyncFnMut(ParkedMessage) -> Result<(), E>,
    ) -> Result<u64, E> {
        let mut scan = self.open_scan(filter, true).await?;
        let mut visited = Ok(());
        while visited.is_ok()
            && let Some((message, _delivery)) = scan.next().await.map_err(Error::from)?
        {
            visited = visit(message).await;
        }
        let finished = scan.finish().await.map_err(|error| Error::from(error).into());
        visited.and(finished)
    }

    /// Permanently deletes the messages that match. Returns their number.
    pub async fn purge(&self, filter: &Filter) -> Result<u64, Error> {
        self.purge_after(filter, async |_| Ok(())).await
    }

    /// Like [`purge`](Self::purge), but first passes the messages to `keep`, one batch at a time.
    ///
    /// A batch is deleted only once `keep` has returned `Ok`, so by then its copy must be durable.
    pub async fn purge_after<E: From<Error>>(
        &self,
        filter: &Filter,
        keep: impl AsyncFnMut(&[ParkedMessage]) -> Result<(), E>,
    ) -> Result<u64, E> {
        let mut scan = self.open_scan(filter, false).await?;
        scan.enable_pin_release(self.producer);
        let purged = purge::purge_in_batches(&mut scan, keep).await;
        let finished = scan.finish().await.map_err(|error| Error::from(error).into());
        purged.and(finished)
    }

    /// Sends the messages that match back to this endpoint only, for their pending handlers. They
    /// keep their ids, and their retry and redelivery counts are reset. Returns their number.
    ///
    /// Each is removed only after its copy is confirmed, so an interrupted replay loses nothing.
    pub async fn replay(&self, filter: &Filter) -> Result<u64, Error> {
        self.replay_to(Replay::Pending, filter).await
    }

    /// Like [`replay`](Self::replay), with a choice of handlers.
    pub async fn replay_to(&self, handlers: Replay, filter: &Filter) -> Result<u64, Error> {
        self.replay_with(filter, &ReplayOptions::new().handlers(handlers)).await
    }

    /// Like [`replay`](Self::replay), with a choice of handlers, a rate or a replacement body.
    pub async fn replay_with(
        &self,
        filter: &Filter,
        options: &ReplayOptions,
    ) -> Result<u64, Error> {
        if self.queue == QueueKind::Fault {
            return Err(Error::Config(format!(
                "the faults of `{}` are reports, and cannot be replayed; replay its errors instead",
                self.endpoint
            )));
        }
        let route = Route::Endpoint(Name::new(self.endpoint)?, QueueKind::Input);
        let mut filter = filter.clone();
        if let Some(bytes) = options.replacement_body_len() {
            let limit = self.producer.capabilities().limits.body_bytes;
            if bytes > limit {
                return Err(Error::Config(format!(
                    "the replacement body of {bytes} bytes is over the size limit of {limit} bytes; \
                     make it smaller"
                )));
            }
            filter.limit = filter.limit.min(1);
        }
        let mut scan = self.open_scan(&filter, false).await?;
        if options.replacement_body_len().is_some() {
            scan.enable_pin_release(self.producer);
        }
        let replayed = Replayer::new(self.producer, &mut scan, options).run(&route).await;
        let finished = scan.finish().await;
        Ok(replayed.and(finished)?)
    }

    async fn open_scan<'f>(
        &'f self,
        filter: &'f Filter,
        read_only: bool,
    ) -> Result<FilteredScan<'f>, Error> {
        let endpoint = Name::new(self.endpoint)?;
        let options = ScanOptions { queue: self.queue, read_only };
        let scan = call_broker(self.producer.broker.admin().open_scan(&endpoint, options)).await?;
        Ok(FilteredScan::new(scan, filter, self.watcher))
    }
}

impl fmt::Debug for Parked<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Parked")
            .field("endpoint", &self.endpoint)
            .field("queue", &self.queue)
            .finish()
    }
}

/// Applications spawn these futures, and an async closure inside one could make it `!Send`.
#[cfg(test)]
#[expect(dead_code, reason = "it only has to compile")]
fn the_operations_can_be_spawned(bus: crate::Bus) {
    let (browsing_bus, purging_bus) = (bus.clone(), bus.clone());
    tokio::spawn(async move { browsing_bus.errors("").browse(&Filter::all()).await });
    tokio::spawn(async move { purging_bus.errors("").purge(&Filter::all()).await });
    tokio::spawn(async move {
        bus.errors("").replay(&Filter::all()).await?;
        bus.operator().diagnose(&Default::default()).await?;
        bus.operator().remove("").await
    });
}
