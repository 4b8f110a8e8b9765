//! Whether the topics that this bus publishes to have a subscription.
//!
//! The service confirms and discards a publish to a topic with none. So a bus with the Manage right
//! reads `SubscriptionCount` while it publishes, for about one topic a second.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use surebus_core::transport::{Confirmation, SendOutcome};
use tokio::time::{Instant, timeout};

use crate::client::management::ManagementClient;

const INTERVAL_PER_TOPIC: Duration = Duration::from_secs(1);

/// The maximum time that a lookup adds to a confirmation.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// The delay after a failed lookup, so that an unreachable management API slows few publishes.
const FAILURE_BACKOFF: Duration = Duration::from_secs(30);

/// Yields whether the topic has a subscription, or `None` if that is unknown.
type Lookup = Shared<BoxFuture<'static, Option<bool>>>;

/// By topic, the last lookup and when its result expires.
#[derive(Default)]
pub(crate) struct SubscriberCache(Mutex<HashMap<Arc<str>, (Lookup, Instant)>>);

impl SubscriberCache {
    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }

    /// Turns `Stored` into `NoSubscriber` if `topic` has no subscription.
    pub(crate) fn check_confirmation(
        &self,
        management: &Arc<ManagementClient>,
        topic: &Arc<str>,
        confirmation: Confirmation,
    ) -> Confirmation {
        let Some(lookup) = self.get_lookup(management, topic) else { return confirmation };
        let (confirmer, checked) = Confirmation::channel();
        tokio::spawn(async move {
            confirmer.resolve(match tokio::join!(confirmation, lookup) {
                (Ok(SendOutcome::Stored), Some(false)) => Ok(SendOutcome::NoSubscriber),
                (result, _) => result,
            });
        });
        checked
    }

    /// Returns `None` if a current result shows that the confirmation needs no change.
    fn get_lookup(&self, management: &Arc<ManagementClient>, topic: &Arc<str>) -> Option<Lookup> {
        let (mut lookups, now) = (self.0.lock(), Instant::now());
        let is_current = |(lookup, expires_at): &(Lookup, Instant)| match lookup.peek() {
            Some(Some(_)) => now < *expires_at,
            _ => now < *expires_at + FAILURE_BACKOFF,
        };
        if let Some((lookup, _)) = lookups.get(topic).filter(|entry| is_current(entry)) {
            return matches!(lookup.peek(), None | Some(Some(false))).then(|| lookup.clone());
        }
        lookups.remove(topic);
        lookups.retain(|_, entry| is_current(entry));
        let interval = INTERVAL_PER_TOPIC * u32::try_from(lookups.len() + 1).unwrap_or(u32::MAX);
        let lookup = has_subscription(Arc::clone(management), Arc::clone(topic)).boxed().shared();
        lookups.insert(Arc::clone(topic), (lookup.clone(), now + interval));
        Some(lookup)
    }
}

async fn has_subscription(management: Arc<ManagementClient>, topic: Arc<str>) -> Option<bool> {
    let request = management.call_if_authorized(management.get(&topic));
    match timeout(LOOKUP_TIMEOUT, request).await.ok()?.ok()?? {
        Some(description) => Some(description.get_count("SubscriptionCount").ok()? > 0),
        None => Some(false),
    }
}
