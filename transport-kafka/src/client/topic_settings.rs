//! Reads the settings of existing topics.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_executor::block_on;
use rdkafka::admin::{
    AdminOptions, ConfigEntry, ConfigResourceResult, ConfigSource, ResourceSpecifier,
};
use surebus_core::transport::TransportError;

use super::{
    admin_requests::{await_admin_result, build_admin_options},
    metadata::fetch_broker_ids,
};
use crate::{
    connection::{Clients, PROBE_TOPIC, REQUEST_TIMEOUT},
    error::convert_error,
    names::{MAX_MESSAGE_BYTES, TopicKind},
};

/// The timeout of the first request to each broker. It is short, because the metadata still lists a
/// broker that has just died.
const INITIAL_VIEW_TIMEOUT: Duration = Duration::from_secs(1);
const READ_SETTINGS_OPERATION: &str = "read the settings of topics";

/// The settings of one topic. It is empty if the topic is missing, or the account may not read them.
#[derive(Default)]
pub(crate) struct TopicSettings {
    pub(crate) effective: BTreeMap<String, String>,
    /// The settings that are set on the topic, and not inherited from the broker.
    pub(crate) overrides: BTreeMap<String, String>,
}

impl TopicSettings {
    fn from_entries(entries: impl Iterator<Item = ConfigEntry>) -> Self {
        let mut settings = Self::default();
        for ConfigEntry { name, value, source, is_default, .. } in entries {
            let Some(value) = value else { continue };
            if source == ConfigSource::DynamicTopic
                || (source == ConfigSource::Unknown && !is_default)
            {
                settings.overrides.insert(name.clone(), value.clone());
            }
            settings.effective.insert(name, value);
        }
        settings
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.effective.is_empty()
    }

    pub(crate) fn size_limit(&self) -> Option<usize> {
        self.effective.get(MAX_MESSAGE_BYTES)?.parse().ok()
    }

    pub(crate) fn min_in_sync_replicas(&self) -> Option<usize> {
        self.effective.get("min.insync.replicas")?.parse().ok()
    }
}

/// The settings of some topics as one broker reports them, or the error of that request.
pub(crate) type BrokerView = Result<Vec<TopicSettings>, TransportError>;

/// The settings of each of `topics`, from any broker that knows that topic.
pub(crate) async fn fetch_settings(
    clients: &Arc<Clients>,
    topics: &[(String, TopicKind)],
) -> Result<Vec<TopicSettings>, TransportError> {
    let mut settings = fetch_broker_settings(clients, topics, None).await?;
    if !settings.iter().any(TopicSettings::is_empty) || clients.admin()?.is_none() {
        return Ok(settings);
    }
    let topics = topics.to_vec();
    let views = clients.run_blocking(move |clients| {
        let names: Vec<_> = topics.iter().map(|(name, _)| name.as_str()).collect();
        clients.retry_while_connected(REQUEST_TIMEOUT, |elapsed| {
            fetch_broker_views(clients, &names, elapsed)
        })
    });
    for view in views.await?.into_iter().flatten() {
        let pairs = settings.iter_mut().zip(view);
        pairs
            .filter(|(current, _)| current.is_empty())
            .for_each(|(current, other)| *current = other);
    }
    Ok(settings)
}

/// The settings of each of `topics`, as broker `broker_id` or else an arbitrary broker knows them.
pub(crate) async fn fetch_broker_settings(
    clients: &Arc<Clients>,
    topics: &[(String, TopicKind)],
    broker_id: Option<i32>,
) -> Result<Vec<TopicSettings>, TransportError> {
    let Some(admin) = clients.admin()?.filter(|_| !topics.is_empty()) else {
        return Ok(parse_results(Vec::new(), topics.len()));
    };
    let resources: Vec<_> = topics.iter().map(|(name, _)| ResourceSpecifier::Topic(name)).collect();
    let request = admin.describe_configs(&resources, &build_admin_options().broker_id(broker_id));
    Ok(parse_results(
        await_admin_result(clients, &admin, READ_SETTINGS_OPERATION, request).await?,
        topics.len(),
    ))
}

/// Requests the settings of `topics` from every broker. This is the only request about a topic that
/// can be addressed to a given broker. Returns no view if the cluster has one broker, or there is
/// no admin client. Blocks.
///
/// `elapsed` is how long the caller has been retrying, and extends the timeout for slow brokers.
pub(crate) fn fetch_broker_views(
    clients: &Clients,
    topics: &[&str],
    elapsed: Duration,
) -> Result<Vec<BrokerView>, TransportError> {
    if topics.is_empty() || fetch_broker_ids(clients)?.len() < 2 {
        return Ok(Vec::new());
    }
    let Some(admin) = clients.admin()? else { return Ok(Vec::new()) };
    // The admin client cannot address a broker that has joined since it last read the metadata.
    let metadata = admin.inner().fetch_metadata(Some(PROBE_TOPIC), REQUEST_TIMEOUT);
    let metadata = metadata.map_err(|error| convert_error(READ_SETTINGS_OPERATION, &error))?;
    let broker_ids = metadata.brokers().iter().map(|broker| broker.id());
    let resources: Vec<_> = topics.iter().copied().map(ResourceSpecifier::Topic).collect();
    let send_request = |broker_id| {
        let options = AdminOptions::new()
            .request_timeout(Some(INITIAL_VIEW_TIMEOUT + elapsed))
            .broker_id(broker_id);
        admin.describe_configs(&resources, &options)
    };
    // Each request is sent when its future is created, so they run concurrently.
    let requests: Vec<_> = broker_ids.map(send_request).collect();
    let wait_for_view = |request| match block_on(request) {
        Ok(results) => Ok(parse_results(results, topics.len())),
        Err(error) => Err(convert_error(READ_SETTINGS_OPERATION, &error)),
    };
    Ok(requests.into_iter().map(wait_for_view).collect())
}

fn parse_results(results: Vec<ConfigResourceResult>, topic_count: usize) -> Vec<TopicSettings> {
    let parse_result = |result: ConfigResourceResult| {
        TopicSettings::from_entries(result.into_iter().flat_map(|resource| resource.entries))
    };
    let mut settings: Vec<_> = results.into_iter().map(parse_result).collect();
    settings.resize_with(topic_count, TopicSettings::default);
    settings
}
