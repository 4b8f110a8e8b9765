//! Blocks writes to an endpoint's topics while a removal counts and deletes them.
//!
//! The fence is a `max.message.bytes` that no record fits. A record in the subscriptions topic holds the
//! original limits and the id of the removal. Another process takes the fence over by replacing that
//! record, and lifts it only after the removal can no longer delete.

use std::{
    collections::BTreeMap,
    ops::ControlFlow,
    sync::Arc,
    time::{Duration, Instant},
};

use rdkafka::{
    Message,
    admin::{AlterConfig, ResourceSpecifier},
};
use serde::{Deserialize, Serialize};
use surebus_core::transport::{Name, TransportError};
use tokio::time::sleep;

use crate::{
    client::{
        admin_requests::{await_admin_result, build_admin_options, require_admin_client},
        metadata::fetch_broker_ids,
        producer::{Partitioning, enqueue_record},
        reader::Reader,
        topic_settings::{TopicSettings, fetch_broker_settings, fetch_settings},
    },
    connection::{Clients, REQUEST_TIMEOUT},
    mapping::Record,
    names::{MAX_MESSAGE_BYTES, TopicKind, build_subscriptions_name},
};

/// A broker reports a setting before its logs enforce it, but applies changes in order. So the first
/// limit is enforced once the second is reported.
const FENCE_LIMITS: [usize; 2] = [2, 1];

/// The maximum time between a removal's check that it owns the fence and its deletion request.
const MAX_OWNERSHIP_AGE: Duration = Duration::from_secs(2);
/// The timeout of the deletion request.
pub(crate) const DELETION_TIMEOUT: Duration = Duration::from_secs(7);
/// Exceeds the sum of the two limits above. After this, a removal that has lost the fence deletes
/// nothing.
const TAKEOVER_DELAY: Duration = Duration::from_secs(10);

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const RECORD_KEY: &[u8] = b"fence";

#[derive(Default, Serialize, Deserialize)]
struct FenceRecord {
    /// The id of the removal, or `None` once provisioning has cancelled it.
    removal_id: Option<u64>,
    /// The `max.message.bytes` of each topic before the fence.
    limits: BTreeMap<String, usize>,
}

pub(crate) struct Fence<'a> {
    clients: &'a Arc<Clients>,
    endpoint: &'a Name,
    topics: Vec<(String, TopicKind)>,
    record: FenceRecord,
    /// Until this time, a deletion of the topics may be in progress.
    deletion_deadline: Instant,
}

pub(crate) fn is_fenced(settings: &TopicSettings) -> bool {
    settings.size_limit().is_some_and(|limit| FENCE_LIMITS.contains(&limit))
}

pub(crate) fn describe_fence(endpoint: &Name) -> String {
    format!(
        "endpoint `{endpoint}` refuses every message, because a removal has fenced its topics with \
         a {MAX_MESSAGE_BYTES} of 1 or 2; provision the topology to lift the fence, or remove the \
         endpoint again"
    )
}

/// Cancels the removal that has fenced `topics`, and restores their limits unless it has deleted them.
pub(crate) async fn cancel_removal(
    clients: &Arc<Clients>,
    endpoint: &Name,
    topics: Vec<(String, TopicKind)>,
) -> Result<(), TransportError> {
    tracing::warn!(%endpoint, "lifting the fence of a removal");
    if Fence::acquire(clients, endpoint, topics, None).await?.lift().await? {
        return Ok(());
    }
    Err(TransportError::unavailable(describe_fence(endpoint)))
}

impl<'a> Fence<'a> {
    /// Saves the limits of `topics` under `removal_id`, and changes none of them yet.
    pub(crate) async fn acquire(
        clients: &'a Arc<Clients>,
        endpoint: &'a Name,
        topics: Vec<(String, TopicKind)>,
        removal_id: Option<u64>,
    ) -> Result<Self, TransportError> {
        let settings = fetch_settings(clients, &topics).await?;
        let is_takeover = settings.iter().any(is_fenced);
        let previous = if is_takeover {
            read_record(clients, endpoint).await?.0
        } else {
            FenceRecord::default()
        };
        let mut limits = BTreeMap::new();
        for ((topic, kind), settings) in topics.iter().zip(&settings) {
            let limit = match settings.size_limit() {
                None => return Err(build_unreadable_error(topic)),
                Some(limit) if !is_fenced(settings) => limit,
                Some(_) => match previous.limits.get(topic) {
                    Some(limit) => *limit,
                    None if kind.is_send_target() => clients.config.send_size_limit(),
                    None => clients.config.copy_size_limit(),
                },
            };
            limits.insert(topic.clone(), limit);
        }
        let record = FenceRecord { removal_id, limits };
        let value = serde_json::to_vec(&record).unwrap_or_default();
        let kafka_record =
            Record { key: Some(RECORD_KEY.into()), value: Some(&value), ..Record::default() };
        let confirmation = enqueue_record(
            clients,
            &build_subscriptions_name(endpoint),
            Partitioning::First,
            kafka_record,
        )?;
        confirmation.await?;
        let delay = if is_takeover { TAKEOVER_DELAY } else { Duration::ZERO };
        Ok(Self { clients, endpoint, topics, record, deletion_deadline: Instant::now() + delay })
    }

    /// Returns once no broker accepts a record for the topics.
    pub(crate) async fn enable(&self) -> Result<(), TransportError> {
        for limit in FENCE_LIMITS {
            let settings = fetch_settings(self.clients, &self.topics).await?;
            let mut pairs = self.topics.iter().zip(&settings);
            if let Some(((topic, _), _)) = pairs.find(|(_, settings)| settings.is_empty()) {
                return Err(build_unreadable_error(topic));
            }
            self.set_limits(settings, |_| limit).await?;
        }
        Ok(())
    }

    /// Fails unless the fence has been in place since [`Self::enable`]. On success, the caller may
    /// request the deletion of the topics immediately, with [`DELETION_TIMEOUT`].
    pub(crate) async fn authorize_deletion(&mut self) -> Result<(), TransportError> {
        loop {
            let settings = fetch_settings(self.clients, &self.topics).await?;
            let (record, read_at) = read_record(self.clients, self.endpoint).await?;
            if record.removal_id != self.record.removal_id || !settings.iter().all(is_fenced) {
                return Err(TransportError::refused(format!(
                    "endpoint `{}` is not removed, because another process has provisioned it or \
                     begun to remove it",
                    self.endpoint
                )));
            }
            if read_at.elapsed() < MAX_OWNERSHIP_AGE {
                self.deletion_deadline = read_at + TAKEOVER_DELAY;
                return Ok(());
            }
        }
    }

    /// Restores the limits of the topics that exist. Returns `false` if another removal owns the fence.
    pub(crate) async fn lift(self) -> Result<bool, TransportError> {
        tokio::time::sleep_until(self.deletion_deadline.into()).await;
        let settings = fetch_settings(self.clients, &self.topics).await?;
        if settings.iter().all(TopicSettings::is_empty) {
            return Ok(true);
        }
        let (record, _) = read_record(self.clients, self.endpoint).await?;
        if record.removal_id.is_some() && record.removal_id != self.record.removal_id {
            return Ok(false);
        }
        let default_limit = self.clients.config.copy_size_limit();
        let get_limit = |topic: &str| *self.record.limits.get(topic).unwrap_or(&default_limit);
        self.set_limits(settings, get_limit).await.map(|()| true)
    }

    /// Sets the limit of each topic that has `settings`, and waits until every broker reports it.
    async fn set_limits(
        &self,
        settings: Vec<TopicSettings>,
        get_limit: impl Fn(&str) -> usize,
    ) -> Result<(), TransportError> {
        // The request replaces all overrides of a topic, so it repeats the others.
        let (mut topics, mut overrides) = (Vec::new(), Vec::new());
        for (topic, mut settings) in self.topics.iter().zip(settings) {
            if !settings.is_empty() {
                let limit = get_limit(&topic.0).to_string();
                settings.overrides.insert(MAX_MESSAGE_BYTES.into(), limit);
                topics.push(topic.clone());
                overrides.push(settings.overrides);
            }
        }
        let changes = topics.iter().zip(&overrides).map(|((topic, _), overrides)| AlterConfig {
            specifier: ResourceSpecifier::Topic(topic),
            entries: overrides.iter().map(|(name, value)| (&**name, &**value)).collect(),
        });
        let changes: Vec<_> = changes.collect();
        let admin = require_admin_client(self.clients)?;
        let request = admin.alter_configs(&changes, &build_admin_options());
        // rdkafka reports success even for a topic whose change the broker refused.
        await_admin_result(self.clients, &admin, "change the settings of topics", request).await?;

        let started_at = Instant::now();
        for broker_id in self.clients.run_blocking(fetch_broker_ids).await? {
            loop {
                let settings =
                    fetch_broker_settings(self.clients, &topics, Some(broker_id)).await?;
                let mut pairs = topics.iter().map(|(topic, _)| topic).zip(settings);
                let stale =
                    pairs.find(|(topic, settings)| settings.size_limit() != Some(get_limit(topic)));
                let Some((topic, _)) = stale else { break };
                if started_at.elapsed() >= REQUEST_TIMEOUT {
                    return Err(TransportError::refused(format!(
                        "cannot set {MAX_MESSAGE_BYTES}={} on topic `{topic}`: broker {broker_id} \
                         does not report the change; grant this account AlterConfigs on the topics \
                         of endpoint `{}`",
                        get_limit(topic),
                        self.endpoint
                    )));
                }
                sleep(POLL_INTERVAL + started_at.elapsed() / 4).await;
            }
        }
        Ok(())
    }
}

/// The latest record, and a time before which no later one was confirmed.
async fn read_record(
    clients: &Arc<Clients>,
    endpoint: &Name,
) -> Result<(FenceRecord, Instant), TransportError> {
    let endpoint = endpoint.clone();
    clients
        .run_blocking(move |clients| {
            let (reader, topic) =
                (Reader::open(clients, &endpoint)?, build_subscriptions_name(&endpoint));
            let (mut latest, mut start) = (FenceRecord::default(), 0);
            // The first pass connects and may be long. The second reads only what was added meanwhile.
            let mut read_new_records = || {
                let (read_at, range) =
                    (Instant::now(), reader.fetch_offset_range(clients, &topic)?);
                reader.read(&topic, range.start.max(start)..range.end, |record| {
                    if record.key() == Some(RECORD_KEY) {
                        let value = record.payload().unwrap_or_default();
                        latest = serde_json::from_slice(value).unwrap_or_default();
                    }
                    ControlFlow::Continue(())
                })?;
                start = range.end;
                Ok::<_, TransportError>(read_at)
            };
            read_new_records()?;
            let read_at = read_new_records()?;
            Ok((latest, read_at))
        })
        .await
}

fn build_unreadable_error(topic: &str) -> TransportError {
    TransportError::refused(format!(
        "cannot read the settings of topic `{topic}`; check that it exists, and that this account \
         has DescribeConfigs on it"
    ))
}
