//! Creates topics, with as many replicas and as many of their settings as the cluster accepts.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rdkafka::{
    admin::{NewTopic, TopicReplication},
    error::RDKafkaErrorCode as Code,
};
use surebus_core::transport::TransportError;

use crate::{
    client::{
        admin_requests::{await_admin_result, build_admin_options, require_admin_client},
        metadata::count_brokers,
    },
    connection::Clients,
    error::{build_error, convert_error_code},
    names::{DEFAULT_REPLICATION_FACTOR, MAX_MESSAGE_BYTES, TopicKind},
};

/// A topic that is still to be created.
struct TopicPlan {
    name: String,
    kind: TopicKind,
    size_limit: usize,
    /// The optional settings that the cluster has refused.
    omitted_settings: BTreeSet<&'static str>,
}

struct Creation<'a> {
    clients: &'a Arc<Clients>,
    plans: Vec<TopicPlan>,
    replication_factor: i32,
}

/// Succeeds if one of `topics` already exists. The brokers may learn of the topics only after this
/// returns.
pub(crate) async fn create_topics(
    clients: &Arc<Clients>,
    topics: &[(String, TopicKind)],
    copy_size_limit: usize,
) -> Result<(), TransportError> {
    let config = &clients.config;
    let plans = topics.iter().map(|(name, kind)| TopicPlan {
        name: name.clone(),
        kind: *kind,
        size_limit: if kind.is_send_target() { config.send_size_limit() } else { copy_size_limit },
        omitted_settings: BTreeSet::new(),
    });
    let replication_factor = config.replication_factor.unwrap_or(DEFAULT_REPLICATION_FACTOR);
    let mut creation = Creation { clients, plans: plans.collect(), replication_factor };
    loop {
        let failures = creation.submit(&|_| true, false).await?;
        creation.plans.retain(|plan| failures.contains_key(&plan.name));
        let Some((topic, &code)) = failures.first_key_value() else { return Ok(()) };
        if code == Code::InvalidReplicationFactor {
            creation.lower_replication_factor(topic).await?;
        } else if is_settings_refusal(code) {
            creation.omit_refused_settings(topic, code).await?;
        } else {
            return Err(convert_error_code(format!("create topic `{topic}`"), code));
        }
    }
}

fn is_settings_refusal(code: Code) -> bool {
    matches!(code, Code::InvalidConfig | Code::PolicyViolation | Code::InvalidRequest)
}

impl TopicPlan {
    fn build_settings(&self, replication_factor: i32) -> BTreeMap<&'static str, String> {
        let mut settings = self.kind.build_settings(self.size_limit, replication_factor);
        settings.retain(|name, _| !self.omitted_settings.contains(name));
        settings
    }
}

impl Creation<'_> {
    /// Requests every topic with the settings that pass `is_included`. Returns the topics that failed.
    async fn submit(
        &self,
        is_included: &(dyn Fn(&str) -> bool + Sync),
        validate_only: bool,
    ) -> Result<BTreeMap<String, Code>, TransportError> {
        let settings: Vec<_> =
            self.plans.iter().map(|plan| plan.build_settings(self.replication_factor)).collect();
        let topics = self.plans.iter().zip(&settings).map(|(plan, settings)| {
            let included = settings.iter().filter(|(name, _)| is_included(name));
            NewTopic {
                name: &plan.name,
                num_partitions: if plan.kind.is_send_target() {
                    self.clients.config.partitions
                } else {
                    1
                },
                replication: TopicReplication::Fixed(self.replication_factor),
                config: included.map(|(name, value)| (*name, value.as_str())).collect(),
            }
        });
        let topics: Vec<_> = topics.collect();
        let admin = require_admin_client(self.clients)?;
        let request =
            admin.create_topics(&topics, &build_admin_options().validate_only(validate_only));
        let results = await_admin_result(self.clients, &admin, "create topics", request).await?;
        let failures = results.into_iter().filter_map(Result::err);
        Ok(failures.filter(|(_, code)| *code != Code::TopicAlreadyExists).collect())
    }

    /// A KRaft controller places replicas on brokers that are down, but not on one that is shutting
    /// down, and a ZooKeeper cluster on neither. So its refusal does not prove that the cluster is small.
    async fn lower_replication_factor(&mut self, topic: &str) -> Result<(), TransportError> {
        let operation = format!("create topic `{topic}` with {} replicas", self.replication_factor);
        let broker_count = self.clients.run_blocking(count_brokers).await?;
        if usize::try_from(self.replication_factor).is_ok_and(|factor| factor <= broker_count) {
            return Err(TransportError::unavailable(format!(
                "cannot {operation}: too few of the cluster's {broker_count} brokers are up; start \
                 them, or set `replication_factor`"
            )));
        }
        if self.clients.config.replication_factor.is_some() || self.replication_factor == 1 {
            return Err(convert_error_code(operation, Code::InvalidReplicationFactor));
        }
        self.replication_factor -= 1;
        Ok(())
    }

    /// The topics whose settings the cluster refuses, if they have only those that pass `is_included`.
    async fn find_refused_topics(
        &self,
        is_included: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<BTreeSet<String>, TransportError> {
        let failures = self.submit(is_included, true).await?.into_iter();
        Ok(failures.filter(|(_, code)| is_settings_refusal(*code)).map(|(name, _)| name).collect())
    }

    /// rdkafka drops the broker's error text, so each setting is validated in a request of its own.
    /// Fails if a required setting is refused, or if no single setting explains the refusal of `topic`.
    async fn omit_refused_settings(
        &mut self,
        topic: &str,
        code: Code,
    ) -> Result<(), TransportError> {
        let replication_factor = self.replication_factor;
        let names = self.plans.iter().flat_map(|plan| plan.build_settings(replication_factor));
        let names: BTreeSet<_> = names.map(|(name, _)| name).collect();
        // A policy that demands some setting refuses each of the others when it is alone.
        let is_setting_demanded = self.find_refused_topics(&|_| false).await?.contains(topic);
        let mut is_explained = false;
        for name in names {
            let is_included = move |other: &str| (other == name) != is_setting_demanded;
            let refused_topics = self.find_refused_topics(&is_included).await?;
            let is_cause =
                |plan: &&mut TopicPlan| refused_topics.contains(&plan.name) != is_setting_demanded;
            for plan in self.plans.iter_mut().filter(is_cause) {
                let Some(value) = plan.build_settings(replication_factor).remove(name) else {
                    continue;
                };
                if plan.kind.requires_setting(name) {
                    return Err(build_setting_error(&plan.name, name, &value));
                }
                tracing::info!(
                    topic = plan.name,
                    name,
                    value,
                    "the cluster refuses this optional setting"
                );
                plan.omitted_settings.insert(name);
                is_explained = true;
            }
            if is_explained && is_setting_demanded {
                break;
            }
        }
        let unexplained = self.plans.iter().find(|plan| plan.name == topic && !is_explained);
        let Some(plan) = unexplained else { return Ok(()) };
        let settings = plan.build_settings(replication_factor);
        let operation =
            format!("create topic `{topic}` with {replication_factor} replicas and {settings:?}");
        Err(build_error(operation, Code::PolicyViolation, code))
    }
}

fn build_setting_error(topic: &str, name: &str, value: &str) -> TransportError {
    let alternative = if name == MAX_MESSAGE_BYTES { ", or lower `max_message_size`" } else { "" };
    TransportError::refused(format!(
        "cannot create topic `{topic}`: the cluster refuses {name}={value}, without which the topic \
         could lose or refuse a message; have the cluster allow that value{alternative}"
    ))
}
