//! Parses an `sb://` URL or a connection string into a [`Config`].

mod connection_string;
mod credential;
mod name_rules;

use std::{path::PathBuf, time::Duration};

use surebus_core::{
    Error,
    transport::{Capabilities, Limits, Settings, Support},
};
use url::Url;

use self::connection_string::parse_settings;
pub(crate) use self::{
    credential::Credential,
    name_rules::{MAX_NAME_BYTES, is_reply_queue, is_valid_entity_name},
};
use crate::error::config_error;

/// The service's limit on the header and all properties of a message together.
const MAX_HEADER_BYTES: usize = 64 << 10;

/// The part of [`MAX_HEADER_BYTES`] that is reserved for what the bus does not count: a dead-letter
/// description, a second id, a session id and the service's annotations.
const RESERVED_HEADER_BYTES: usize = 6 << 10;

/// The client advertises half of its idle timeout, and Microsoft's AMQP library refuses a connection
/// that advertises less than 5 s.
const MIN_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

const MINUTE: Duration = Duration::from_secs(60);

pub(crate) struct Config {
    /// The host, with its port if one was given, as it appears in tokens and entity descriptions.
    pub(crate) authority: String,
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) is_emulator: bool,
    /// Has no trailing slash.
    pub(crate) management_endpoint: String,
    /// The only entity that the key is valid for.
    pub(crate) entity_path: Option<String>,
    /// An existing queue for replies. Without it, the bus creates one.
    pub(crate) reply_queue: Option<String>,
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) connection_timeout: Duration,
    pub(crate) idle_timeout: Duration,
    pub(crate) max_in_flight: u32,
    pub(crate) max_message_size: usize,
    pub(crate) lock_duration: Duration,
    pub(crate) duplicate_detection: Option<Duration>,
    pub(crate) max_size_in_megabytes: Option<u32>,
}

impl Config {
    /// Also returns the credential, if `text` contains one.
    pub(crate) fn parse(text: &str) -> Result<(Self, Option<Credential>), Error> {
        let mut settings = parse_settings(text.trim())?;
        let endpoint = settings
            .take_with("endpoint", "like `sb://name.servicebus.windows.net/`", |text| {
                parse_origin(text).filter(|url| url.scheme() == "sb")
            })?
            .ok_or_else(|| {
                config_error(
                    "has no `Endpoint`; copy the complete connection string from the Azure portal",
                )
            })?;
        let credential = Credential::take_from_settings(&mut settings)?;
        let is_emulator = settings
            .take_with("use_development_emulator", "`true` or `false`", |text| {
                text.to_ascii_lowercase().parse().ok()
            })?
            .unwrap_or(false);
        settings.take_with(
            "transport_type",
            "`Amqp`, as WebSockets are not supported",
            |text| ["amqp", "amqptcp"].contains(&&*text.to_ascii_lowercase()).then_some(()),
        )?;
        let management = settings.take_with(
            "management_endpoint",
            "an `https://` address with no path, or for an emulator an `http://` one",
            |text| {
                parse_origin(text)
                    .filter(|url| url.scheme() == "https" || is_emulator && url.scheme() == "http")
            },
        )?;
        let host = endpoint.host_str().unwrap_or_default().to_ascii_lowercase();
        let config = Self {
            authority: endpoint.authority().to_ascii_lowercase(),
            port: endpoint.port().unwrap_or(if is_emulator { 5672 } else { 5671 }),
            management_endpoint: match management {
                Some(url) => url.as_str().trim_end_matches('/').to_owned(),
                None if is_emulator => format!("http://{host}:5300"),
                None => format!("https://{host}"),
            },
            host: host.trim_matches(['[', ']']).to_owned(),
            is_emulator,
            entity_path: settings.take_text("entity_path")?,
            reply_queue: settings.take_with(
                "reply_queue",
                "a queue's name that ends in `_reply`",
                |text| is_reply_queue(text).then(|| text.to_owned()),
            )?,
            ca_file: settings.take_text("cacertfile")?.map(PathBuf::from),
            connection_timeout: settings.take_duration("connection_timeout")?.unwrap_or(MINUTE / 6),
            idle_timeout: take_duration_in_range(&mut settings, "idle_timeout", 2, 240)?
                .unwrap_or(MINUTE)
                .max(MIN_IDLE_TIMEOUT),
            max_in_flight: settings.take_number("max_in_flight", 1..=65_536)?.unwrap_or(1024),
            max_message_size: settings
                .take_number("max_message_size", 128 << 10..=100 << 20)?
                .unwrap_or(256 << 10),
            lock_duration: take_duration_in_range(&mut settings, "lock_duration", 5, 300)?
                .unwrap_or(MINUTE),
            duplicate_detection: take_duration_in_range(
                &mut settings,
                "duplicate_detection",
                20,
                7 * 86_400,
            )?,
            max_size_in_megabytes: settings.take_number("max_size_in_megabytes", 1024..=81_920)?,
        };
        settings.finish()?;
        if config.is_emulator && config.ca_file.is_some() {
            return Err(config_error(
                "sets both `cacertfile` and `use_development_emulator`, but an emulator has no TLS; remove one",
            ));
        }
        Ok((config, credential))
    }

    /// The URI of `entity`, which is also the audience of its token.
    pub(crate) fn entity_uri(&self, entity: &str) -> String {
        format!("sb://{}/{entity}", self.authority)
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        // The service's size limit covers the body and the headers together.
        let mut limits = Limits::new(
            self.max_message_size - MAX_HEADER_BYTES,
            MAX_HEADER_BYTES - RESERVED_HEADER_BYTES,
        );
        limits.property_bytes = 128;
        limits.name_bytes = MAX_NAME_BYTES;
        let mut capabilities = Capabilities::new("asb", limits);
        capabilities.messaging_system = Some("azure.servicebus".into());
        capabilities.durability = Support::Native;
        capabilities.confirmed_send = Support::Native;
        capabilities.dead_lettering = Support::Native;
        capabilities.delayed_delivery = Support::Native;
        capabilities.scheduled_publish = Support::Native;
        capabilities.cancel_schedule = Support::Native;
        capabilities.delivery_counting = Support::Native;
        capabilities.ordering_by_key = Support::Native;
        capabilities.replies = Support::Native;
        capabilities.attaching = Support::Native;
        capabilities.attaching_queues = Support::Emulated;
        capabilities
    }
}

/// Accepts only a scheme, a host and an optional port.
fn parse_origin(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| {
        let is_origin = !url.authority().contains('@') && url.query().or(url.fragment()).is_none();
        is_origin && url.host_str().is_some_and(|host| !host.is_empty()) && url.path().len() <= 1
    })
}

fn take_duration_in_range(
    settings: &mut Settings,
    name: &'static str,
    min_seconds: u64,
    max_seconds: u64,
) -> Result<Option<Duration>, Error> {
    let [min, max] = [min_seconds, max_seconds].map(Duration::from_secs);
    match settings.take_duration(name)? {
        Some(duration) if duration < min || duration > max => {
            let [min, max] = [min, max].map(humantime::format_duration);
            Err(config_error(&format!("must give a `{name}` from {min} to {max}")))
        }
        duration => Ok(duration),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONNECTION_STRING: &str = "Endpoint=sb://Shop.servicebus.windows.net/;SharedAccessKeyName=root;SharedAccessKey=SECRET+/x=";

    #[test]
    fn urls_and_connection_strings_parse_alike_in_snake_case_and_pascal_case() {
        let host = "shop.servicebus.windows.net";
        for text in [
            format!(" {CONNECTION_STRING};LockDuration=30s;TransportType=Amqp;\n"),
            format!("lock_duration=30; {}", CONNECTION_STRING.replace("Endpoint", "endpoint")),
            format!("sb://root:SECRET+/x=@{host}?lock_duration=30s"),
            format!("SB://root:SECRET%2B%2Fx%3D@{host}/?LockDuration=30s"),
            format!(
                "sb://{host}?shared_access_key_name=root&SharedAccessKey=SECRET+/x=&lockduration=30"
            ),
        ] {
            let (config, Some(Credential::Key { name, key })) = Config::parse(&text).unwrap()
            else {
                panic!("{text} has a key");
            };
            assert_eq!((&*name, &*key), ("root", "SECRET+/x="), "{text}");
            assert_eq!((&*config.host, config.port, config.is_emulator), (host, 5671, false));
            assert_eq!(config.management_endpoint, format!("https://{host}"));
            assert_eq!(config.lock_duration, Duration::from_secs(30));
        }
    }

    #[test]
    fn an_emulator_uses_its_default_ports_without_tls() {
        let (config, _) = Config::parse("Endpoint=sb://[::1];UseDevelopmentEmulator=True").unwrap();
        assert_eq!((&*config.host, config.port), ("::1", 5672));
        assert_eq!(config.management_endpoint, "http://[::1]:5300");
    }

    #[test]
    fn an_invalid_setting_is_reported_without_the_key() {
        let with_setting = |setting: &str| format!("{CONNECTION_STRING};{setting}");
        let cases = [
            (with_setting("Prefetch=1"), "unknown setting \"prefetch\""),
            (with_setting("ReplyQueue=billing"), "ends in `_reply`"),
            (with_setting("LockDuration=1s"), "from 5s to 5m"),
            (with_setting("LockDuration=9;lock_duration=9"), "twice"),
            (with_setting("TransportType=AmqpWebSockets"), "WebSockets"),
            (with_setting("ManagementEndpoint=http://host"), "https://"),
            (with_setting("SharedAccessSignature=SECRET"), "not both"),
            (with_setting("UseDevelopmentEmulator=true;cacertfile=ca.pem"), "no TLS"),
            (with_setting("SECRETSECRETSECRETSECRETSECRETSECRETSECRETS="), "name=value"),
            (with_setting("SECRET"), "name=value"),
            ("SharedAccessKeyName=root;SharedAccessKey=SECRET".into(), "no `Endpoint`"),
            ("Endpoint=sb://host;SharedAccessKey=SECRET".into(), "both"),
            ("sb://root:SECRET@host/queue".into(), "`endpoint`"),
            ("sb://root:SECRET@host:port".into(), "`endpoint`"),
            ("sb://root:1?SECRET=@host".into(), "percent-encode"),
        ];
        for (text, cause) in cases {
            let error = Config::parse(&text).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.to_uppercase().contains("SECRET"), "{error}");
        }
    }
}
