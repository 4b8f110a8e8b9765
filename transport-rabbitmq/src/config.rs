//! The settings of an `amqp://` or `amqps://` URL.

use std::time::Duration;

use lapin::{
    tcp::{OwnedIdentity, OwnedTLSConfig},
    uri::{AMQPScheme, AMQPUri, SASLMechanism},
};
use surebus_core::{
    Error,
    transport::{BrokerUrl, Capabilities, Certificates, Limits, Settings, Support},
};

use crate::client::management::Management;

/// The bytes of a header frame that are not part of the headers and properties that the bus counts.
const FRAME_OVERHEAD: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QueueType {
    Quorum,
    Classic,
}

pub(crate) struct Config {
    pub(crate) hosts: Vec<AMQPUri>,
    pub(crate) tls: Tls,
    pub(crate) queue_type: QueueType,
    pub(crate) connection_name: String,
    pub(crate) connection_timeout: Duration,
    pub(crate) frame_max: u32,
    pub(crate) max_in_flight: u32,
    max_message_size: usize,
    pub(crate) consumer_timeout: Duration,
    pub(crate) management: Option<Management>,
}

pub(crate) struct Tls(Certificates);

impl Config {
    pub(crate) fn parse(url: &str) -> Result<Self, Error> {
        let (mut hosts, query) = parse_hosts(url)?;
        let mut settings = Settings::parse("RabbitMQ", query)?;
        let queue_type = settings.take_with("queue_type", "`quorum` or `classic`", |text| {
            match text.to_ascii_lowercase().as_str() {
                "quorum" => Some(QueueType::Quorum),
                "classic" => Some(QueueType::Classic),
                _ => None,
            }
        })?;
        let heartbeat =
            settings.take_duration("heartbeat")?.map_or(15, |period| period.as_secs().max(1));
        let mechanism = settings.take_with("auth_mechanism", "`plain` or `external`", |text| {
            text.parse::<SASLMechanism>().ok()
        })?;
        let frame_max =
            settings.take_number("frame_max", 32 << 10..=16 << 20)?.unwrap_or(128 << 10);
        for host in &mut hosts {
            host.query.heartbeat = Some(heartbeat.try_into().unwrap_or(u16::MAX));
            host.query.auth_mechanism = mechanism;
            host.query.frame_max = Some(frame_max);
        }
        let is_secure = hosts.iter().all(|host| host.scheme == AMQPScheme::AMQPS);
        let tls = Tls::take(&mut settings, is_secure)?;
        let connection_timeout =
            settings.take_duration("connection_timeout")?.unwrap_or(Duration::from_secs(5));
        let management =
            settings.take_text("management_url")?.zip(hosts.first()).map(|(url, account)| {
                Management::new(&url, account, tls.0.clone(), connection_timeout)
            });
        let config = Self {
            management: management.transpose()?,
            tls,
            hosts,
            queue_type: queue_type.unwrap_or(QueueType::Quorum),
            connection_name: settings
                .take_text("connection_name")?
                .unwrap_or_else(|| "surebus".into()),
            connection_timeout,
            frame_max,
            max_in_flight: settings.take_number("max_in_flight", 1..=65_536)?.unwrap_or(1024),
            max_message_size: settings
                .take_number("max_message_size", 1..=512 << 20)?
                .unwrap_or(16 << 20),
            consumer_timeout: settings
                .take_duration("consumer_timeout")?
                .unwrap_or(Duration::from_secs(30 * 60)),
        };
        settings.finish().map(|()| config)
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        let mut limits =
            Limits::new(self.max_message_size, self.frame_max as usize - FRAME_OVERHEAD);
        limits.longest_hold = Some(self.consumer_timeout);
        let mut capabilities = Capabilities::new("rabbitmq", limits);
        capabilities.durability = Support::Native;
        capabilities.confirmed_send = Support::Native;
        capabilities.dead_lettering = Support::Emulated;
        capabilities.delayed_delivery = Support::Emulated;
        capabilities.delivery_counting = match self.queue_type {
            QueueType::Quorum => Support::Native,
            QueueType::Classic => Support::Unsupported,
        };
        capabilities.ordering_by_key = Support::Emulated;
        capabilities.replies = Support::Native;
        capabilities.attaching = Support::Native;
        capabilities.attaching_queues = Support::Emulated;
        capabilities.exchanges = Support::Native;
        capabilities
    }
}

/// Returns one URI for each host in `url`, and the query string.
fn parse_hosts(url: &str) -> Result<(Vec<AMQPUri>, &str), Error> {
    let config_error = |cause: &str| {
        Error::Config(format!(
            "the RabbitMQ URL is not valid: {cause}; the expected form is amqp://user:password@host:port,host:port/vhost"
        ))
    };
    let url = BrokerUrl::split("RabbitMQ", url)?;
    let (scheme, path, query) = (url.scheme, url.path, url.query);
    // The `@` may belong to the vhost, and the client's parser would end the password early.
    if url.user_info.contains(['/', '#']) {
        return Err(config_error(
            "an `@` follows the host; percent-encode that, and any `/`, `?` or `#` in the password",
        ));
    }
    // By the URI specification a lone `/` names the empty vhost, but users mean the default one.
    let path = if path == "/" { "" } else { path };
    let credentials =
        if url.user_info.is_empty() { String::new() } else { format!("{}@", url.user_info) };
    let uri = |host: &str| format!("{scheme}://{credentials}{host}{path}").parse();
    let hosts = url.hosts().map(uri).collect::<Result<_, String>>();
    Ok((hosts.map_err(|cause| config_error(&cause))?, query))
}

/// Returns `host:port`, with an IPv6 address in brackets.
pub(crate) fn format_address(host: &AMQPUri) -> String {
    let (name, port) = (host.authority.host.trim_matches(['[', ']']), host.authority.port);
    if name.contains(':') { format!("[{name}]:{port}") } else { format!("{name}:{port}") }
}

impl Tls {
    fn take(settings: &mut Settings, is_secure: bool) -> Result<Self, Error> {
        let tls = Self(settings.take_certificates(is_secure, "amqps")?);
        tls.read().map_err(Error::Config)?;
        Ok(tls)
    }

    /// Reads the PEM files. Called for each connection, so that a renewed certificate is used.
    pub(crate) fn read(&self) -> Result<OwnedTLSConfig, String> {
        let read = |path: &String| {
            std::fs::read_to_string(path)
                .map_err(|error| format!("cannot read the PEM file {path:?}: {error}"))
        };
        let identity = |(certificate, key): &(String, String)| -> Result<_, String> {
            Ok(OwnedIdentity::PKCS8 { pem: read(certificate)?.into(), key: read(key)?.into() })
        };
        Ok(OwnedTLSConfig {
            identity: self.0.identity.as_ref().map(identity).transpose()?,
            cert_chain: self.0.ca.as_ref().map(read).transpose()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_host_of_a_list_gets_the_credentials_and_the_vhost() {
        let config =
            Config::parse(" AMQP://me:p%40ss,w@one,two:5673,[::1]:9/a%2Fb?heartbeat=7\n").unwrap();
        let hosts: Vec<_> = config.hosts.iter().map(format_address).collect();
        assert_eq!(hosts, ["one:5672", "two:5673", "[::1]:9"]);
        for host in config.hosts {
            assert_eq!(
                (host.authority.userinfo.password.as_str(), host.vhost.as_str()),
                ("p@ss,w", "a/b")
            );
            assert_eq!(host.query.heartbeat, Some(7));
        }
    }

    #[test]
    fn the_default_vhost_is_the_same_however_it_is_spelled() {
        for url in [
            "amqp://host",
            "amqp://host/",
            "amqp://host/%2f",
            "amqp://host//",
            "amqp://host/?heartbeat=5s",
        ] {
            assert_eq!(Config::parse(url).unwrap().hosts[0].vhost, "/", "{url}");
        }
    }

    #[test]
    fn an_invalid_url_is_explained_without_its_password() {
        let cases = [
            ("amqp://me:SECRET@host?prefetch=1", "unknown setting \"prefetch\""),
            ("amqp://me:SECRET@host?queue_type=stream", "`quorum` or `classic`"),
            ("amqp://me:SECRET@host?heartbeat=1&heartbeat=2", "twice"),
            ("amqp://host?management_url=host:15672", "https://host:15671"),
            ("amqp://host?management_url=http://me:SECRET%40host", "credentials"),
            ("amqps://me:SECRET@host?management_url=http://host", "use https://"),
            ("amqp://me:SECRET@host:port", "port"),
            ("amqp://me:1?SECRET@host", "percent-encode"),
            ("amqp://me:1/SECRET@host", "percent-encode"),
            ("amqp://me:SECRET@host?cacertfile=ca.pem", "amqps://"),
            ("amqps://me:SECRET@host?certfile=a.pem", "keyfile"),
            ("amqps://me:SECRET@host?cacertfile=absent.pem", "absent.pem"),
        ];
        for (url, cause) in cases {
            let error = Config::parse(url).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.to_uppercase().contains("SECRET"), "{error}");
        }
    }
}
