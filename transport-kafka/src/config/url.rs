//! The hosts, the credentials and the client settings of a URL.

use std::collections::BTreeMap;

use surebus_core::{
    Error,
    transport::{BrokerUrl, Certificates, Settings},
};

use super::librdkafka::ConnectionConfig;

pub(super) struct KafkaUrl<'a> {
    is_secure: bool,
    credentials: Option<(String, String)>,
    pub(super) hosts: String,
    pub(super) query: &'a str,
}

impl<'a> KafkaUrl<'a> {
    pub(super) fn split(url: &'a str) -> Result<Self, Error> {
        let config_error = |cause: &str| {
            Error::Config(format!(
                "the Kafka URL is not valid: {cause}; the format is kafka://user:password@host:port,host:port"
            ))
        };
        let url = BrokerUrl::split("Kafka", url)?;
        let (scheme, query) = (url.scheme, url.query);
        let is_secure = scheme.eq_ignore_ascii_case("kafkas");
        if !is_secure && !scheme.eq_ignore_ascii_case("kafka") {
            return Err(config_error("the scheme is neither kafka:// nor kafkas://"));
        }
        let credentials = match url.decode_credentials() {
            Some((user, Some(password))) => Some((user, password)),
            Some((_, None)) => return Err(config_error("the user has no password")),
            None => None,
        };
        let hosts = url.hosts().map(parse_host).collect::<Option<Vec<_>>>();
        let hosts = hosts.filter(|_| url.path.trim_matches('/').is_empty());
        let hosts = hosts.ok_or_else(|| {
            config_error("a host or a port is malformed, or a path follows the hosts")
        })?;
        Ok(Self { is_secure, credentials, hosts: hosts.join(","), query })
    }
}

fn parse_host(text: &str) -> Option<String> {
    let host_and_port = text.rsplit_once(':').filter(|_| !text.ends_with(']'));
    let (host, port) = host_and_port.unwrap_or((text, "9092"));
    let is_host_char = |c: char| c.is_ascii_alphanumeric() || ".-_[:]".contains(c);
    let port: u16 = port.parse().ok()?;
    (!host.is_empty() && host.chars().all(is_host_char)).then(|| format!("{host}:{port}"))
}

pub(super) fn parse_connection_config(
    url: &KafkaUrl<'_>,
    settings: &mut Settings,
) -> Result<ConnectionConfig, Error> {
    let config_error = |cause: &str| Err(Error::Config(format!("the Kafka URL {cause}")));
    let Certificates { ca, identity } = settings.take_certificates(url.is_secure, "kafkas")?;
    let mut derived_settings = BTreeMap::from_iter(ca.map(|ca| ("ssl.ca.location", ca)));
    if let Some((certificate, key)) = identity {
        derived_settings
            .extend([("ssl.certificate.location", certificate), ("ssl.key.location", key)]);
    }
    let expected = "`plain`, `scram-sha-256` or `scram-sha-512`";
    let mechanism = settings.take_with("auth_mechanism", expected, |text| {
        ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(text))
    })?;
    match url.credentials.clone() {
        Some((user, password)) => derived_settings.extend([
            ("sasl.mechanisms", mechanism.unwrap_or("PLAIN").to_owned()),
            ("sasl.username", user),
            ("sasl.password", password),
        ]),
        None if mechanism.is_some() => return config_error("has an `auth_mechanism`, but no user"),
        None => {}
    }
    let is_librdkafka_setting = |name: &str| {
        name.contains('.') || ["acks", "debug", "partitioner", "retries"].contains(&name)
    };
    ConnectionConfig::new(
        url.hosts.clone(),
        url.is_secure,
        derived_settings,
        settings.take_all(is_librdkafka_setting),
    )
}
