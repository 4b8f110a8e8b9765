//! The settings of a `kafka://` or `kafkas://` URL.

mod librdkafka;
mod token;
mod topic_name;
mod url;

use std::{path::PathBuf, time::Duration};

use surebus_core::{
    Error,
    transport::{Capabilities, Limits, Settings, Support},
};

pub(crate) use librdkafka::{ConnectionConfig, Purpose};
pub use token::Token;
pub(crate) use token::TokenProvider;
use topic_name::build_default_reply_topic;
pub(crate) use topic_name::{is_reply_address, is_topic_name};
use url::{KafkaUrl, parse_connection_config};

/// The maximum that a copy adds to a record: the error text, the pending handlers and framing.
pub(crate) const COPY_OVERHEAD_BYTES: usize = 64 << 10;

/// Azure Event Hubs allows four commits a second for each partition.
const EVENT_HUBS_COMMIT_INTERVAL: Duration = Duration::from_millis(250);
/// A part of the host name of every Event Hubs namespace, in each of Azure's clouds.
const EVENT_HUBS_HOST_PART: &str = ".servicebus.";

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) connection: ConnectionConfig,
    pub(crate) admin_connection: Option<ConnectionConfig>,
    pub(crate) partitions: i32,
    pub(crate) replication_factor: Option<i32>,
    pub(crate) from_beginning: bool,
    pub(crate) max_ahead: i64,
    pub(crate) max_in_flight: u32,
    pub(crate) connection_timeout: Duration,
    pub(crate) rebalance_drain: Option<Duration>,
    pub(crate) min_commit_interval: Duration,
    pub(crate) reply_topic: String,
    pub(crate) max_message_size: usize,
}

impl Config {
    pub(crate) fn parse(url: &str) -> Result<Self, Error> {
        let url = KafkaUrl::split(url)?;
        let mut settings = Settings::parse("Kafka", url.query)?;
        let from_beginning =
            settings.take_with("subscribe_from", "`end` or `beginning`", |text| {
                ["end", "beginning"].iter().position(|value| value.eq_ignore_ascii_case(text))
            })?;
        let reply_topic =
            settings.take_with("reply_topic", "a topic that ends in `_reply`", |text| {
                is_reply_address(text).then(|| text.to_owned())
            })?;
        let is_event_hubs = url.hosts.to_ascii_lowercase().contains(EVENT_HUBS_HOST_PART);
        let config = Self {
            connection: parse_connection_config(&url, &mut settings)?,
            admin_connection: None,
            partitions: settings.take_number("partitions", 1..=10_000)?.unwrap_or(6),
            replication_factor: settings.take_number("replication_factor", 1..=32)?,
            from_beginning: from_beginning == Some(1),
            max_ahead: settings.take_number("max_ahead", 1..=100_000_000)?.unwrap_or(100_000),
            max_in_flight: settings.take_number("max_in_flight", 1..=65_536)?.unwrap_or(8192),
            connection_timeout: settings
                .take_duration("connection_timeout")?
                .unwrap_or(Duration::from_secs(5)),
            rebalance_drain: settings.take_duration("rebalance_drain")?,
            min_commit_interval: settings
                .take_duration("min_commit_interval")?
                .or(is_event_hubs.then_some(EVENT_HUBS_COMMIT_INTERVAL))
                .unwrap_or_default(),
            reply_topic: reply_topic
                .unwrap_or_else(|| build_default_reply_topic(&get_program_name())),
            max_message_size: settings
                .take_number("max_message_size", 1..=16 << 20)?
                .unwrap_or(1_000_000),
        };
        settings.finish().map(|()| config)
    }

    /// How long a revoked partition waits for its running handlers. A slower handler runs
    /// concurrently with the next owner's, which breaks ordering, so an ordered endpoint has a
    /// longer default.
    pub(crate) fn rebalance_drain(&self, is_ordered: bool) -> Duration {
        self.rebalance_drain.unwrap_or(Duration::from_secs(if is_ordered { 60 } else { 5 }))
    }

    /// The `max.message.bytes` of input and published topics: the maximum body plus the maximum
    /// headers.
    pub(crate) fn send_size_limit(&self) -> usize {
        2 * (self.max_message_size + COPY_OVERHEAD_BYTES)
    }

    /// The `max.message.bytes` of the topics that only receive copies. It has a large margin,
    /// because a broker measures another producer's record after compression, and the copy is
    /// uncompressed.
    pub(crate) fn copy_size_limit(&self) -> usize {
        (2 * self.send_size_limit()).max(8 << 20)
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        // Kafka has one limit for the whole record, so another producer's record may be all
        // headers.
        let mut limits =
            Limits::new(self.max_message_size, self.max_message_size + COPY_OVERHEAD_BYTES);
        limits.property_bytes = 32 << 10;
        let mut capabilities = Capabilities::new("kafka", limits);
        capabilities.durability = Support::Native;
        capabilities.confirmed_send = Support::Native;
        capabilities.dead_lettering = Support::Emulated;
        capabilities.delayed_delivery = Support::Emulated;
        capabilities.delivery_counting = Support::Emulated;
        capabilities.ordering_by_key = Support::Native;
        capabilities.replies = Support::Emulated;
        capabilities.attaching = Support::Native;
        capabilities
    }
}

fn get_program_name() -> String {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    path.file_stem().map_or("surebus".into(), |name| name.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_credentials_and_passed_settings_reach_the_client() {
        let url =
            " KAFKAS://me:p%40ss,w@one,two:9,[::1]/?auth_mechanism=scram-sha-512&linger.ms=7\n";
        let client = Config::parse(url).unwrap().connection.build_client_config(Purpose::Produce);
        let expected = [
            ("bootstrap.servers", "one:9092,two:9,[::1]:9092"),
            ("security.protocol", "sasl_ssl"),
            ("sasl.mechanisms", "SCRAM-SHA-512"),
            ("sasl.password", "p@ss,w"),
            ("linger.ms", "7"),
            ("acks", "all"),
        ];
        for (name, value) in expected {
            assert_eq!(client.get(name), Some(value), "{name}");
        }
    }

    #[test]
    fn commits_are_limited_to_four_a_second_on_event_hubs_only() {
        let parse_interval = |url| Config::parse(url).unwrap().min_commit_interval.as_millis();
        assert_eq!(parse_interval("kafkas://shop.servicebus.windows.net:9093"), 250);
        assert_eq!(parse_interval("kafka://host"), 0);
    }

    #[test]
    fn consumers_do_not_depend_on_the_default_group_protocol() {
        let endpoint = surebus_core::transport::Name::new("billing").unwrap();
        let connection = Config::parse("kafka://host").unwrap().connection;
        let settings = connection.build_client_config(Purpose::Consume(&endpoint));
        assert_eq!(settings.get("group.protocol"), Some("classic"));
    }

    #[test]
    fn an_invalid_url_is_reported_without_its_secrets() {
        let cases = [
            ("kafka://me:SECRET@host?prefetch=1", "unknown setting \"prefetch\""),
            ("kafka://me:SECRET@host?no.such=SECRET", "`no.such`"),
            ("kafka://me:SECRET@host?linger.ms=SECRET", "`linger.ms`"),
            ("kafka://me:SECRET@host?subscribe_from=middle", "`end` or `beginning`"),
            ("kafka://me:SECRET@host?reply_topic=billing", "`_reply`"),
            ("kafka://me:SECRET@host:port", "port"),
            ("kafka://me:SECRET@host/topic", "path"),
            ("kafka://", "host"),
            ("kafka://me:1?SECRET@host", "percent-encode"),
            ("kafka://SECRET@host", "no password"),
            ("kafka://host?auth_mechanism=plain", "no user"),
            ("kafka://me:SECRET@host?cacertfile=ca.pem", "kafkas://"),
            ("kafkas://me:SECRET@host?certfile=Cargo.toml", "keyfile"),
            ("kafkas://me:SECRET@host?cacertfile=absent.pem", "absent.pem"),
        ];
        for (url, cause) in cases {
            let message = Config::parse(url).err().unwrap().to_string();
            assert!(message.contains(cause), "{message}");
            assert!(!message.to_uppercase().contains("SECRET"), "{message}");
        }
    }

    #[test]
    fn a_setting_that_would_break_a_guarantee_is_refused_by_name() {
        let settings = [
            "acks=1",
            "request.required.acks=0",
            "enable.idempotence=false",
            "enable.auto.commit=true",
            "enable.auto.offset.store=true",
            "auto.offset.reset=latest",
            "topic.auto.offset.reset=latest",
            "partitioner=random",
            "allow.auto.create.topics=true",
            "delivery.report.only.error=true",
            "group.id=other",
            "security.protocol=plaintext",
        ];
        for setting in settings {
            let message =
                Config::parse(&format!("kafka://host?{setting}")).err().unwrap().to_string();
            let (name, _) = setting.split_once('=').unwrap();
            assert!(message.contains(&format!("`{name}` cannot be set")), "{message}");
        }
    }
}
