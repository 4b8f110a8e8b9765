//! The librdkafka settings of each kind of client.

use std::collections::BTreeMap;

use rdkafka::{ClientConfig, config::RDKafkaLogLevel};
use surebus_core::{Error, transport::Name};

use super::token::TokenProvider;

/// The settings that a URL may not change, with all their aliases, and the reason for the error.
const RESERVED_SETTINGS: &[(&[&str], &str)] = &[
    (
        &["acks", "request.required.acks", "enable.idempotence", "delivery.report.only.error"],
        "a send succeeds only when every in-sync replica has the record, without duplicates and in order",
    ),
    (
        &["enable.auto.commit", "auto.commit.enable", "enable.auto.offset.store"],
        "an offset is committed only when every earlier record is finished",
    ),
    (&["auto.offset.reset"], "no record is skipped silently; see `subscribe_from`"),
    (&["partitioner"], "a key goes to the partition that the Java client would choose"),
    (&["allow.auto.create.topics"], "a send to a missing endpoint must be refused"),
    (&["transactional.id"], "the bus does not use Kafka's transactions"),
    (
        &["group.id", "group.protocol", "partition.assignment.strategy", "enable.partition.eof"],
        "the bus runs each endpoint's consumer group",
    ),
    (&["bootstrap.servers", "metadata.broker.list"], "list the brokers as the URL's hosts"),
    (
        &[
            "security.protocol",
            "sasl.mechanism",
            "sasl.mechanisms",
            "sasl.username",
            "sasl.password",
        ],
        "use kafkas:// for TLS, and the URL's user and `auth_mechanism` for SASL",
    ),
];

const COMMON_DEFAULTS: &[(&str, &str)] = &[
    ("allow.auto.create.topics", "false"),
    ("client.id", "surebus"),
    // A new client also waits half of this time before its first connection to each broker.
    ("reconnect.backoff.ms", "20"),
    ("reconnect.backoff.max.ms", "1000"),
    ("socket.keepalive.enable", "true"),
    ("socket.timeout.ms", "30000"),
    // For this long, a send to a topic that was deleted waits instead of failing.
    ("topic.metadata.propagation.max.ms", "3000"),
];

const PRODUCER_DEFAULTS: &[(&str, &str)] = &[
    // rdkafka installs `BusPartitioner` only if at least one topic-level setting, such as this, is
    // set.
    ("acks", "all"),
    ("enable.idempotence", "true"),
    // Records still accumulate into batches while earlier requests are in flight.
    ("linger.ms", "0"),
    // Otherwise librdkafka sends a burst without keys to one partition, and does not call
    // `BusPartitioner`.
    ("sticky.partitioning.linger.ms", "0"),
    ("message.timeout.ms", "60000"),
    // Each topic has its own limit, which the broker enforces.
    ("message.max.bytes", "1000000000"),
    ("queue.buffering.max.kbytes", "262144"),
];

const CONSUMER_DEFAULTS: &[(&str, &str)] = &[
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("auto.offset.reset", "error"),
    // librdkafka's default will become `consumer`, which rejects the three settings below.
    ("group.protocol", "classic"),
    ("partition.assignment.strategy", "cooperative-sticky"),
    ("session.timeout.ms", "10000"),
    // A member learns of a rebalance from its heartbeat.
    ("heartbeat.interval.ms", "500"),
    // These bound each partition's queue.
    ("queued.max.messages.kbytes", "8192"),
    ("queued.min.messages", "10000"),
    ("fetch.queue.backoff.ms", "10"),
    // A partition whose queue is no longer full must wait for the end of the current fetch, which
    // lasts this long if the other partitions are idle.
    ("fetch.wait.max.ms", "100"),
    ("fetch.error.backoff.ms", "100"),
];

#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    Produce,
    Administer,
    /// Consumes as a member of this endpoint's group.
    Consume(&'a Name),
    /// Reads this endpoint's offsets and topics without joining its group.
    Inspect(&'a Name),
    /// Reads this reply topic.
    ReadReplies(&'a str),
}

/// The brokers' addresses, the credentials and the client settings.
#[derive(Clone)]
pub(crate) struct ConnectionConfig {
    pub(crate) hosts: String,
    is_secure: bool,
    derived_settings: BTreeMap<&'static str, String>,
    passthrough_settings: BTreeMap<String, String>,
    pub(crate) token_provider: Option<TokenProvider>,
}

impl ConnectionConfig {
    pub(crate) fn new(
        hosts: String,
        is_secure: bool,
        derived_settings: BTreeMap<&'static str, String>,
        passthrough_settings: BTreeMap<String, String>,
    ) -> Result<Self, Error> {
        init_openssl();
        for (name, value) in &passthrough_settings {
            let config_error = |cause| Err(Error::Config(format!("`{name}` {cause}")));
            // librdkafka also accepts topic-level settings with this prefix.
            let unprefixed_name = name.strip_prefix("topic.").unwrap_or(name);
            if let Some((_, reason)) =
                RESERVED_SETTINGS.iter().find(|(names, _)| names.contains(&unprefixed_name))
            {
                return config_error(format!("cannot be set in the Kafka URL: {reason}"));
            }
            // librdkafka's error quotes the value, which may be a secret.
            if ClientConfig::new().set(name, value).create_native_config().is_err() {
                return config_error(
                    "in the Kafka URL is unknown to librdkafka, or has an invalid value".into(),
                );
            }
        }
        Ok(Self { hosts, is_secure, derived_settings, passthrough_settings, token_provider: None })
    }

    pub(crate) fn set_token_provider(&mut self, token_provider: TokenProvider) {
        self.derived_settings.insert("sasl.mechanisms", "OAUTHBEARER".into());
        self.token_provider = Some(token_provider);
    }

    pub(crate) fn uses_tokens(&self) -> bool {
        self.token_provider.is_some()
    }

    pub(crate) fn build_client_config(&self, purpose: Purpose<'_>) -> ClientConfig {
        let mut client = ClientConfig::new();
        let defaults = match purpose {
            Purpose::Produce => PRODUCER_DEFAULTS,
            Purpose::Administer => &[],
            Purpose::Consume(_) | Purpose::Inspect(_) | Purpose::ReadReplies(_) => {
                CONSUMER_DEFAULTS
            }
        };
        for (name, value) in COMMON_DEFAULTS.iter().chain(defaults) {
            client.set(*name, *value);
        }
        let protocol = match (self.derived_settings.contains_key("sasl.mechanisms"), self.is_secure)
        {
            (false, false) => "plaintext",
            (false, true) => "ssl",
            (true, false) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        };
        client.set("bootstrap.servers", &self.hosts).set("security.protocol", protocol);
        client.extend(
            self.derived_settings.iter().map(|(name, value)| ((*name).to_owned(), value.clone())),
        );
        for (name, value) in &self.passthrough_settings {
            // If both aliases of a setting were set, librdkafka could use either value.
            let name = match name.as_str() {
                "queue.buffering.max.ms" => "linger.ms",
                "delivery.timeout.ms" => "message.timeout.ms",
                name => name,
            };
            client.set(name, value);
        }
        client.set_log_level(RDKafkaLogLevel::Debug);
        match purpose {
            Purpose::Produce => &mut client,
            // The admin client's log queue cannot be polled, so it would grow without bound.
            Purpose::Administer => client.set_log_level(RDKafkaLogLevel::Emerg),
            Purpose::Consume(endpoint) => client.set("group.id", endpoint.as_str()),
            Purpose::Inspect(endpoint) => client
                .set("group.id", endpoint.as_str())
                .set("enable.partition.eof", "true")
                .set("fetch.wait.max.ms", "10")
                .remove("group.instance.id"),
            // librdkafka requires `group.id` even for a consumer that joins no group. A broker
            // responds to a fetch as soon as it has one byte, so the long wait only avoids empty
            // responses.
            Purpose::ReadReplies(topic) => client
                .set("group.id", topic)
                .set("fetch.min.bytes", "1")
                .set("fetch.wait.max.ms", "500")
                .set("fetch.queue.backoff.ms", "1")
                .remove("group.instance.id"),
        };
        client
    }
}

/// Initializes OpenSSL without its exit handler. This must precede every call into librdkafka.
///
/// Each of librdkafka's threads seeds its random numbers from OpenSSL, with or without TLS, and so has
/// thread-local OpenSSL state. The first such call would register `OPENSSL_cleanup` with `atexit`. That
/// frees the state of all threads without a lock, so a thread that ends meanwhile frees it again.
fn init_openssl() {
    // This passes `OPENSSL_INIT_NO_ATEXIT`.
    openssl_sys::init();
}
