//! Renews leases from a dedicated thread while the application's runtime does not.
//!
//! A handler's own task renews its leases at a third of their duration, on tokio's clock, which a
//! test may have paused. This thread renews those that reach half of it on the system's clock. It
//! therefore calls the store only when a runtime is blocked or a renewal has failed.

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    error::StoreError,
    runtime::call_store_with_timeout,
    store::{InboxStore, Lease},
    transport::BackgroundRuntime,
};

const CHECKS_PER_LEASE: u32 = 12;
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// Short enough for a second attempt within a lease of the default duration.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(5);

/// The leases of each running handler, by their owner.
type Registry = Mutex<HashMap<i64, Registration>>;

struct Registration {
    leases: Arc<[Lease]>,
    /// When the last successful acquisition or renewal started.
    renewed_at: Instant,
}

/// Dropping it ends its thread.
pub(super) struct BackgroundRenewer {
    registry: Arc<Registry>,
    _runtime: BackgroundRuntime,
}

/// Keeps the leases of one owner registered until it is dropped.
pub(crate) struct LeaseGuard<'a> {
    registry: &'a Registry,
    owner: i64,
    pub(super) leases: Arc<[Lease]>,
}

impl BackgroundRenewer {
    pub(super) fn start(store: Arc<dyn InboxStore>, lease_duration: Duration) -> io::Result<Self> {
        let (runtime, registry) = (BackgroundRuntime::start("surebus-inbox")?, Arc::default());
        runtime.handle().spawn(run_renewal_loop(store, Arc::clone(&registry), lease_duration));
        Ok(Self { registry, _runtime: runtime })
    }

    pub(super) fn register(&self, owner: i64, leases: Arc<[Lease]>) -> LeaseGuard<'_> {
        let registration = Registration { leases: Arc::clone(&leases), renewed_at: Instant::now() };
        self.registry.lock().insert(owner, registration);
        LeaseGuard { registry: &self.registry, owner, leases }
    }
}

impl LeaseGuard<'_> {
    pub(super) fn record_renewal(&self, started_at: Instant) {
        record_renewal(self.registry, self.owner, started_at);
    }
}

impl Drop for LeaseGuard<'_> {
    fn drop(&mut self) {
        self.registry.lock().remove(&self.owner);
    }
}

fn record_renewal(registry: &Registry, owner: i64, started_at: Instant) {
    if let Some(registration) = registry.lock().get_mut(&owner) {
        registration.renewed_at = registration.renewed_at.max(started_at);
    }
}

async fn run_renewal_loop(
    store: Arc<dyn InboxStore>,
    registry: Arc<Registry>,
    lease_duration: Duration,
) {
    loop {
        sleep((lease_duration / CHECKS_PER_LEASE).max(MIN_CHECK_INTERVAL)).await;
        let overdue_leases: Vec<_> = registry
            .lock()
            .values()
            .filter(|registration| registration.renewed_at.elapsed() >= lease_duration / 2)
            .flat_map(|registration| registration.leases.iter().cloned())
            .collect();
        let (lease_count, started_at) = (overdue_leases.len(), Instant::now());
        if lease_count == 0 {
            continue;
        }
        let owners: Vec<_> = overdue_leases.iter().map(|lease| lease.owner).collect();
        match renew_leases(&*store, overdue_leases, lease_duration).await {
            Ok(()) => {
                owners.into_iter().for_each(|owner| record_renewal(&registry, owner, started_at));
                tracing::warn!(
                    lease_count,
                    "renewed overdue inbox leases from the background thread; a handler may be \
                     blocking the runtime"
                );
            }
            Err(error) => {
                tracing::warn!(lease_count, error = ?error.to_string(), "cannot renew overdue inbox leases");
            }
        }
    }
}

/// A store takes sorted, distinct keys. Two deliveries of one message need a call each.
async fn renew_leases(
    store: &dyn InboxStore,
    mut leases: Vec<Lease>,
    lease_duration: Duration,
) -> Result<(), StoreError> {
    leases.sort_by(|left, right| left.key.cmp(&right.key));
    while !leases.is_empty() {
        let mut previous_key = None;
        let is_first_of_key = |lease: &mut Lease| {
            previous_key.replace(lease.key.clone()).as_ref() != Some(&lease.key)
        };
        let batch: Vec<_> = leases.extract_if(.., is_first_of_key).collect();
        let renewal = async { store.renew_in_background(&batch, lease_duration).await };
        call_store_with_timeout(RENEWAL_TIMEOUT, renewal).await?;
    }
    Ok(())
}
