//! Binds the input queue of an endpoint to its exchanges.

use lapin::Channel;
use surebus_core::transport::{EndpointSpec, Name, Provisioning, TransportError};

use super::exchanges::{declare_topic, require_exchange};
use crate::{
    client::to_short_string,
    connection::AdminConnection,
    error::map_error,
    names::{Subscription, list_subscriptions},
};

/// Recreates the deleted topics and bindings of `endpoint`, or reports the first that is missing.
pub(crate) async fn restore_subscriptions(
    admin: &AdminConnection,
    endpoint: &EndpointSpec,
    mode: Provisioning,
) -> Result<(), TransportError> {
    provision_subscriptions(admin, endpoint, mode).await?;
    match mode {
        Provisioning::Create => Ok(()),
        Provisioning::Verify => verify_bindings(admin, endpoint).await,
    }
}

/// Creates the topics and bindings of `endpoint`, or verifies that its exchanges exist. It returns
/// the first error, but only an outage stops it, so one missing exchange does not block the others.
pub(crate) async fn provision_subscriptions(
    admin: &AdminConnection,
    endpoint: &EndpointSpec,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let (mut reusable_channel, mut first_error) = (None, None);
    for subscription in list_subscriptions(endpoint) {
        let channel = match reusable_channel.take() {
            Some(channel) => channel,
            None => admin.open_channel().await?,
        };
        match provision_subscription(&channel, &endpoint.name, &subscription, mode).await {
            Ok(()) => reusable_channel = Some(channel),
            Err(error) if error.is_outage() => return Err(error),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.map_or(Ok(()), Err)
}

async fn provision_subscription(
    channel: &Channel,
    endpoint: &Name,
    subscription: &Subscription<'_>,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let Subscription { exchange, key, is_topic } = *subscription;
    if is_topic {
        declare_topic(channel, exchange, mode).await?;
    } else {
        require_exchange(channel, exchange).await?;
    }
    match mode {
        // AMQP cannot check whether a binding exists, and binding again changes nothing.
        Provisioning::Create => bind_queue(channel, endpoint.as_str(), exchange, key).await,
        Provisioning::Verify => Ok(()),
    }
}

pub(crate) async fn bind_queue(
    channel: &Channel,
    queue: &str,
    exchange: &str,
    key: &str,
) -> Result<(), TransportError> {
    let (options, arguments) = Default::default();
    let bound = channel.queue_bind(
        to_short_string(queue)?,
        to_short_string(exchange)?,
        to_short_string(key)?,
        options,
        arguments,
    );
    bound
        .await
        .map_err(|error| map_error(format!("bind `{queue}` to exchange {exchange:?}"), &error))
}

/// Fails as `Missing` if the management API shows that a binding of `endpoint` was deleted.
async fn verify_bindings(
    admin: &AdminConnection,
    endpoint: &EndpointSpec,
) -> Result<(), TransportError> {
    let (expected, queue) = (list_subscriptions(endpoint), endpoint.name.as_str());
    let Some(management) = admin.config().management.as_ref().filter(|_| !expected.is_empty())
    else {
        return Ok(());
    };
    // Messaging does not depend on the management API, so only `describe_endpoint` reports its
    // failure, as a warning.
    let Ok(bindings) = management.fetch_bindings(queue).await else { return Ok(()) };
    let is_missing = |subscription: &&Subscription<'_>| {
        !bindings.iter().any(|binding| {
            binding.source == subscription.exchange
                && (subscription.is_topic || binding.routing_key == subscription.key)
        })
    };
    expected.iter().find(is_missing).map_or(Ok(()), |Subscription { exchange, key, .. }| {
        Err(TransportError::missing(format!(
            "queue `{queue}` is not bound to exchange {exchange:?} with key {key:?}, and misses its \
             messages; run `surebus provision`"
        )))
    })
}
