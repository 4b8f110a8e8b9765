//! The test API: fault injection and inspection.

use std::time::{Duration, SystemTime};

use crate::auth::{Claim, Rights};
use crate::clock::{to_millis, to_unix_millis};
use crate::error::DETACH_FORCED;
use crate::namespace::{Counts, EntityKind, Settings};
use crate::server::StandIn;
use crate::service::Activity;

impl StandIn {
    /// Returns the counts of client activity so far.
    pub fn activity(&self) -> Activity {
        self.state.lock().service.activity.clone()
    }

    /// Returns the message counts of a queue, a topic or a `topic/subscriptions/name`, if it
    /// exists.
    pub fn counts(&self, path: &str) -> Option<Counts> {
        let state = self.state.lock();
        Some(state.service.namespace.entity(&path.to_ascii_lowercase()).ok()?.counts())
    }

    /// The path of every queue, topic and subscription, in lower case.
    pub fn entities(&self) -> Vec<String> {
        let state = self.state.lock();
        state.service.namespace.list_by_prefix("").map(|entity| entity.key.to_string()).collect()
    }

    /// Creates a queue with the service's defaults, as an operator would.
    ///
    /// # Panics
    /// If the name is taken or not valid.
    pub fn create_queue(&self, name: &str) {
        let mut state = self.state.lock();
        let created = state.service.namespace.create(name, EntityKind::Queue, Settings::default());
        created.map(drop).expect("the queue can be created");
    }

    /// Deletes an entity, as an operator would. Returns whether it existed.
    pub fn delete(&self, path: &str) -> bool {
        let mut state = self.state.lock();
        let existed = state.service.namespace.delete(&path.to_ascii_lowercase()).is_ok();
        state.sweep();
        existed
    }

    /// Accepts `token` as an Entra ID bearer token with `rights`, until `expires_at`.
    pub fn allow_bearer(&self, token: &str, rights: Rights, expires_at: SystemTime) {
        let claim = Claim::new(rights, to_unix_millis(expires_at));
        self.state.lock().service.authority.bearer_claims.insert(token.to_owned(), claim);
    }

    /// Rejects the next `count` transfers, completions, `$management` operations and HTTP calls
    /// with `server-busy`. Zero ends the throttling.
    pub fn throttle(&self, count: usize) {
        self.state.lock().service.throttled_requests = count;
    }

    /// Rejects the next `count` completions with `server-busy`, on a link or on `$management`.
    /// Their messages stay locked. Zero ends the throttling.
    pub fn throttle_completions(&self, count: usize) {
        self.state.lock().service.throttled_completions = count;
    }

    /// Attaches the next `count` links that wait for a session with no session id, and no lock.
    pub fn omit_session_ids(&self, count: usize) {
        self.state.lock().service.omitted_session_ids = count;
    }

    /// Refuses the next `count` links that wait for a session with `amqp:internal-error`.
    pub fn fail_session_accepts(&self, count: usize) {
        self.state.lock().service.failed_session_accepts = count;
    }

    /// While `enabled`, a request to delete an entity fails with status 500, and deletes nothing.
    pub fn fail_deletions(&self, enabled: bool) {
        self.state.lock().service.failing_deletions = enabled;
    }

    /// While `enabled`, the description of an entity has no `CountDetails`.
    pub fn omit_counts(&self, enabled: bool) {
        self.state.lock().service.omitting_counts = enabled;
    }

    /// While `enabled`, the entity at `path` has reached its `MaxSizeInMegabytes`.
    ///
    /// # Panics
    /// If there is no entity at `path`.
    pub fn set_full(&self, path: &str, enabled: bool) {
        let mut state = self.state.lock();
        let entity = state.service.namespace.entity_mut(&path.to_ascii_lowercase());
        entity.expect("the entity exists").is_full = enabled;
    }

    /// Moves the messages of the entity at `path` to its transfer dead-letter queue.
    ///
    /// # Panics
    /// If there is no entity at `path`.
    pub fn move_to_transfer_dead_letters(&self, path: &str) {
        let mut state = self.state.lock();
        let entity = state.service.namespace.entity_mut(&path.to_ascii_lowercase());
        entity.expect("the entity exists").move_to_transfer_dead_letters();
    }

    /// While `enabled`, senders to entities get no more link credit.
    pub fn withhold_credit(&self, enabled: bool) {
        self.state.lock().service.withholding_credit = enabled;
    }

    /// Detaches every link but those to `$cbs`, as the service does to idle ones.
    pub fn detach_links(&self) {
        self.state.lock().detach_all(&DETACH_FORCED.error("The link is force detached."));
    }

    /// Closes every AMQP socket, with no AMQP close. Messages are kept.
    pub fn drop_connections(&self) {
        self.state.lock().drop_connections();
    }

    /// Discards every message lock without notifying clients, as a failover of the service does.
    pub fn discard_locks(&self) {
        self.state.lock().service.namespace.discard_locks();
    }

    /// While `enabled`, a message whose link has closed stays locked until the lock expires.
    /// Otherwise it is requeued immediately.
    pub fn keep_orphaned_locks(&self, enabled: bool) {
        self.state.lock().service.namespace.keeps_orphaned_locks = enabled;
    }

    /// Sets two idle timeouts to `timeout`: that of a link without traffic (default 10 minutes),
    /// and that of a connection without links (default 5 minutes).
    pub fn shorten_idle(&self, timeout: Duration) {
        let service = &mut self.state.lock().service;
        (service.link_idle_timeout, service.connection_idle_timeout) =
            (to_millis(timeout), to_millis(timeout));
    }

    /// Limits later message and session locks to `max_duration`, regardless of `LockDuration`.
    pub fn shorten_locks(&self, max_duration: Duration) {
        self.state.lock().service.namespace.max_lock_duration = Some(to_millis(max_duration));
    }

    /// Limits the lifetime of later tokens to `max_duration`, regardless of their expiry.
    pub fn shorten_tokens(&self, max_duration: Duration) {
        self.state.lock().service.authority.max_token_lifetime = Some(to_millis(max_duration));
    }

    /// Limits `AutoDeleteOnIdle` to `max_duration` on the entities that set it. The service's
    /// minimum is 5 minutes.
    pub fn shorten_auto_delete(&self, max_duration: Duration) {
        self.state.lock().service.namespace.max_auto_delete_idle = Some(to_millis(max_duration));
    }
}
