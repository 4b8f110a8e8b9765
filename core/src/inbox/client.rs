//! The calls that a running bus makes to the store of an inbox.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::{
    batcher::RequestBatcher,
    definition::{Inbox, InboxOptions},
    renewal::{BackgroundRenewer, LeaseGuard},
    response,
};
use crate::{
    error::{Error, StoreError},
    message::{CodecError, Envelope, generate_owner_id},
    policy::validate_periods,
    runtime::{RetryBackoff, Supervisor, call_store, run_store_purge_loop},
    store::{InboxKey, InboxResponse, InboxStore, Lease, LeaseOutcome},
};

/// The upper bound of [`InboxOptions::max_response_bytes`].
const MAX_RESPONSE_BYTES: usize = 1 << 20;

pub(crate) struct InboxClient {
    pub(crate) store: Arc<dyn InboxStore>,
    pub(super) options: InboxOptions,
    lease_batcher: RequestBatcher<Lease, LeaseOutcome>,
    done_batcher: RequestBatcher<InboxKey, ()>,
    response_batcher: RequestBatcher<InboxResponse, ()>,
    renewer: BackgroundRenewer,
}

impl InboxClient {
    pub(crate) fn new(
        Inbox { store, options }: Inbox,
        supervisor: &Supervisor,
    ) -> Result<Arc<Self>, Error> {
        let InboxOptions { retention, purge_interval, lease, max_response_bytes } = options;
        let periods =
            [("retention", retention), ("purge_interval", purge_interval), ("lease", lease)];
        validate_periods("the inbox", periods)?;
        if max_response_bytes > MAX_RESPONSE_BYTES {
            return Err(Error::Config(format!(
                "the inbox's `max_response_bytes` must be at most {MAX_RESPONSE_BYTES}, got \
                 {max_response_bytes}"
            )));
        }
        let renewer = BackgroundRenewer::start(Arc::clone(&store), lease).map_err(|error| {
            StoreError::unavailable(format!(
                "cannot start the thread that renews inbox leases: {error}; raise the process's \
                 limits on threads and open files"
            ))
        })?;
        let [lease_store, done_store, response_store] = [&store; 3].map(Arc::clone);
        let acquire_leases = move |leases: Vec<Lease>| {
            let store = Arc::clone(&lease_store);
            async move { store.acquire_leases(&leases, lease).await }
        };
        let mark_done = move |keys: Vec<InboxKey>| {
            let store = Arc::clone(&done_store);
            async move { store.mark_done(&keys, retention).await.map(|()| vec![(); keys.len()]) }
        };
        let mark_done_with_responses = move |responses: Vec<InboxResponse>| {
            let store = Arc::clone(&response_store);
            async move {
                store.mark_done_with_responses(&responses, retention).await?;
                Ok(vec![(); responses.len()])
            }
        };
        Ok(Arc::new(Self {
            store,
            options,
            lease_batcher: RequestBatcher::spawn(
                supervisor,
                |lease: &Lease| &lease.key,
                acquire_leases,
            ),
            done_batcher: RequestBatcher::spawn(supervisor, |key| key, mark_done),
            response_batcher: RequestBatcher::spawn(
                supervisor,
                |response: &InboxResponse| &response.key,
                mark_done_with_responses,
            ),
            renewer,
        }))
    }

    pub(crate) fn retention(&self) -> Duration {
        self.options.retention
    }

    /// Creates the leases of one delivery. Call this before
    /// [`acquire_leases`](Self::acquire_leases), since the runtime may be blocked between the
    /// store's grant and the arrival of its response.
    pub(crate) fn register_leases(&self, keys: Vec<InboxKey>) -> LeaseGuard<'_> {
        let owner = generate_owner_id();
        self.renewer.register(owner, keys.into_iter().map(|key| Lease { key, owner }).collect())
    }

    /// Acquires the lease for every name of a handler, or for none.
    pub(crate) async fn acquire_leases(
        &self,
        guard: &LeaseGuard<'_>,
    ) -> Result<LeaseOutcome, StoreError> {
        let outcomes = self.submit_leases(&guard.leases).await?;
        let outcome = LeaseOutcome::combine(outcomes.iter().copied());
        if outcome != LeaseOutcome::Acquired && outcomes.contains(&LeaseOutcome::Acquired) {
            self.release_leases(guard).await;
        }
        Ok(outcome)
    }

    /// Renews the leases of `guard` periodically. Losing a lease does not cancel its handler, since
    /// a partial effect is no better than a duplicated one.
    pub(crate) async fn run_renewal_loop(&self, guard: &LeaseGuard<'_>) -> Infallible {
        loop {
            tokio::time::sleep(self.options.lease / 3).await;
            let started_at = std::time::Instant::now();
            match self.submit_leases(&guard.leases).await {
                Ok(_) => guard.record_renewal(started_at),
                Err(error) => {
                    tracing::warn!(error = ?error.to_string(), "cannot renew an inbox lease");
                }
            }
        }
    }

    /// Records the work as done, with `response`. Retries for the duration of a lease from the first
    /// failure, since the alternative is an effect with no record.
    pub(crate) async fn mark_done(
        &self,
        guard: &LeaseGuard<'_>,
        response: Option<&Bytes>,
    ) -> Result<(), StoreError> {
        let (mut backoff, mut deadline) = (RetryBackoff::default(), None);
        loop {
            let keys = guard.leases.iter().map(|lease| lease.key.clone());
            let Err(error) = try_join_all(keys.map(|key| self.mark_key_done(key, response))).await
            else {
                return Ok(());
            };
            let now = Instant::now();
            if now >= *deadline.get_or_insert(now + self.options.lease) {
                return Err(error);
            }
            backoff.wait().await;
        }
    }

    async fn mark_key_done(
        &self,
        key: InboxKey,
        response: Option<&Bytes>,
    ) -> Result<(), StoreError> {
        match response.cloned() {
            Some(bytes) => self.response_batcher.submit(InboxResponse { key, bytes }).await,
            None => self.done_batcher.submit(key).await,
        }
    }

    /// An error is ignored, since the leases expire anyway.
    pub(crate) async fn release_leases(&self, guard: &LeaseGuard<'_>) {
        let _ = call_store(self.store.release_leases(&guard.leases)).await;
    }

    pub(crate) fn encode_response(&self, response: &Result<Envelope, CodecError>) -> Bytes {
        response::encode(response, self.options.max_response_bytes)
    }

    /// The inner error says why the record of `keys` has no response.
    pub(crate) async fn fetch_response(
        &self,
        keys: &[InboxKey],
    ) -> Result<Result<Envelope, String>, StoreError> {
        call_store(self.store.fetch_response(keys)).await.map(response::decode)
    }

    pub(crate) async fn run_purge_loop(&self) {
        let interval = self.options.purge_interval;
        run_store_purge_loop("inbox", interval, |limit| self.store.purge_expired(limit)).await;
    }

    async fn submit_leases(&self, leases: &[Lease]) -> Result<Vec<LeaseOutcome>, StoreError> {
        try_join_all(leases.iter().map(|lease| self.lease_batcher.submit(lease.clone()))).await
    }
}
