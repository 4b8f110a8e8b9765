//! Declares topics, and inspects external exchanges, which are never created.

use lapin::{
    Channel, ExchangeKind,
    options::ExchangeDeclareOptions,
    types::{AMQPValue, FieldTable},
};
use surebus_core::transport::{EndpointSpec, ErrorKind, Provisioning, TransportError};

use crate::{
    client::to_short_string,
    connection::AdminConnection,
    error::{map_error, parse_exchange_type},
};

/// The exchange types that deliver none of their messages to the binding key `#`, or only a share.
const UNATTACHABLE_TYPES: [&str; 5] =
    ["direct", "x-consistent-hash", "x-modulus-hash", "x-random", "x-local-random"];

pub(crate) async fn declare_topic(
    channel: &Channel,
    topic: &str,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let passive = mode == Provisioning::Verify;
    let options = ExchangeDeclareOptions { passive, durable: true, ..Default::default() };
    let declared = channel.exchange_declare(
        to_short_string(topic)?,
        ExchangeKind::Fanout,
        options,
        FieldTable::default(),
    );
    let operation = if passive { "find" } else { "declare" };
    declared.await.map_err(|error| map_error(format!("{operation} topic `{topic}`"), &error))
}

/// Fails unless the external exchange `name` exists. The error is `Refused` and not `Missing`,
/// because no bus would create the exchange.
pub(crate) async fn require_exchange(channel: &Channel, name: &str) -> Result<(), TransportError> {
    if exchange_exists(channel, name).await? {
        return Ok(());
    }
    Err(TransportError::refused(format!(
        "exchange {name:?} does not exist; check its spelling, or have its owner declare it"
    )))
}

/// After `false`, the broker has closed `channel`.
pub(crate) async fn exchange_exists(channel: &Channel, name: &str) -> Result<bool, TransportError> {
    let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
    let found = channel.exchange_declare(
        to_short_string(name)?,
        Default::default(),
        passive,
        FieldTable::default(),
    );
    match found.await.map_err(|error| map_error(format!("find exchange {name:?}"), &error)) {
        Err(error) if error.kind() == ErrorKind::Missing => Ok(false),
        found => found.map(|()| true),
    }
}

/// Rejects `attach` on an exchange that would not deliver every message to `endpoint`.
pub(crate) async fn check_attached_types(
    admin: &AdminConnection,
    endpoint: &EndpointSpec,
) -> Result<(), TransportError> {
    for exchange in &endpoint.attached {
        match fetch_exchange_type(admin, exchange).await? {
            Some(kind) if UNATTACHABLE_TYPES.contains(&kind.as_str()) => {
                return Err(TransportError::refused(format!(
                    "endpoint `{}` cannot `attach` exchange {exchange:?}: its type is `{kind}`, so \
                     no binding receives all its messages; use `bind({exchange:?}, key)` for each \
                     routing key",
                    endpoint.name
                )));
            }
            Some(_) => {}
            None => tracing::warn!(
                endpoint = %endpoint.name,
                ?exchange,
                "cannot read the type of an attached exchange, and a direct one would deliver \
                 nothing; add `management_url` to the URL, or grant the configure permission on it"
            ),
        }
    }
    Ok(())
}

/// Returns `None` if this account may not read the type.
async fn fetch_exchange_type(
    admin: &AdminConnection,
    name: &str,
) -> Result<Option<String>, TransportError> {
    require_exchange(&admin.open_channel().await?, name).await?;
    if let Some(management) = &admin.config().management
        && let Ok(kind) = management.fetch_exchange_type(name).await
    {
        return Ok(Some(kind));
    }
    // Only the rejection of an inequivalent declaration names the type. The broker compares the
    // type first, and the invalid argument keeps it from creating an exchange that has just been
    // deleted.
    let mut invalid = FieldTable::default();
    invalid.insert("alternate-exchange".into(), AMQPValue::Boolean(false));
    let (channel, direct) = (admin.open_channel().await?, ExchangeKind::Direct);
    let declared =
        channel.exchange_declare(to_short_string(name)?, direct, Default::default(), invalid).await;
    let Err(error) = declared else { return Ok(None) };
    parse_exchange_type(name, &error)
}
