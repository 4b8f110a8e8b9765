//! Removes subscriptions and endpoints, after checking that they hold no messages.

use std::{collections::BTreeSet, time::Duration};

use super::operator::{EndpointStatus, Operator};
use crate::{
    error::{Error, TransportError},
    message::Name,
    runtime::call_broker,
    transport::EndpointSpec,
};

/// The delay between two counts. A message that moves between queues during the first count can be
/// missed, but has arrived by the second.
const RECHECK_DELAY: Duration = Duration::from_secs(1);

/// What happens to the messages that a subscription still holds when it is removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unread {
    /// The subscription is not removed while it holds messages.
    #[default]
    Refuse,
    /// The messages are discarded, and the endpoint never receives them.
    Discard,
}

impl Operator<'_> {
    /// Removes the subscription of `endpoint` to `topic`. Returns the number of discarded messages.
    ///
    /// An instance that still handles a type of that topic subscribes again within seconds, so stop
    /// or upgrade those first.
    pub async fn unsubscribe(
        &self,
        endpoint: &str,
        topic: &str,
        unread: Unread,
    ) -> Result<u64, Error> {
        let unread_count = self.check_unsubscribe(endpoint, topic, unread).await?;
        call_broker(self.admin().unsubscribe(&Name::new(endpoint)?, topic)).await?;
        Ok(unread_count)
    }

    /// Runs the checks of [`unsubscribe`](Self::unsubscribe), and changes nothing.
    pub async fn check_unsubscribe(
        &self,
        endpoint: &str,
        topic: &str,
        unread: Unread,
    ) -> Result<u64, Error> {
        let usage = self.describe_endpoint(&Name::new(endpoint)?).await?;
        let Some(subscriptions) = usage.subscriptions else { return Ok(0) };
        match subscriptions.get(topic) {
            None => Err(TransportError::missing(format!(
                "endpoint `{endpoint}` does not subscribe to {topic:?}; its topics are {:?}",
                subscriptions.keys()
            ))),
            Some(unread_count @ 1..) if unread == Unread::Refuse => Err(TransportError::refused(format!(
                "the subscription of `{endpoint}` to {topic:?} holds {unread_count} messages, which would be \
                 lost with it; have them handled or replayed first, or choose to discard them"
            ))),
            Some(unread_count) => Ok(*unread_count),
        }
        .map_err(Error::from)
    }

    /// Deletes `endpoint`, with its subscriptions and its fault reports. Its topics stay.
    ///
    /// It refuses while anything is waiting, delayed or parked, or an instance is known to run. A
    /// message that is confirmed during the removal is kept, and the removal is then refused.
    pub async fn remove(&self, endpoint: &str) -> Result<(), Error> {
        self.check_remove(endpoint).await?;
        tokio::time::sleep(RECHECK_DELAY).await;
        let status = self.status(endpoint).await?;
        ensure_unused(&status)?;

        let mut spec = EndpointSpec::new(Name::new(endpoint)?, BTreeSet::new(), true);
        for topic in
            status.subscriptions.into_iter().flat_map(|subscriptions| subscriptions.into_keys())
        {
            match Name::parse_topic(&topic) {
                Ok(name) => spec.topics.insert(name),
                Err(_) => spec.attached.insert(topic),
            };
        }
        if call_broker(self.admin().remove_if_empty(&spec)).await? {
            return Ok(());
        }
        Err(removal_error(endpoint, "a message or a consumer arrived; see its status").into())
    }

    /// Runs the checks of [`remove`](Self::remove), and changes nothing.
    pub async fn check_remove(&self, endpoint: &str) -> Result<(), Error> {
        Ok(ensure_unused(&self.status(endpoint).await?)?)
    }
}

fn ensure_unused(status: &EndpointStatus) -> Result<(), TransportError> {
    let EndpointStatus { endpoint, waiting, delayed, errors, skipped, .. } = status;
    let subscribed_count: u64 =
        status.subscriptions.iter().flat_map(|subscriptions| subscriptions.values()).sum();
    let cause = if waiting + delayed + errors + skipped > 0 {
        format!(
            "the endpoint has {waiting} waiting, {delayed} delayed, {errors} failed and {skipped} skipped \
             messages; have them handled, or replay or purge them"
        )
    } else if subscribed_count > 0 {
        format!("its subscriptions hold {subscribed_count} messages; have them handled")
    } else if status.consumers.is_some_and(|consumers| consumers > 0) {
        "an instance consumes it, and may have unsettled messages; stop the instance".to_owned()
    } else if status.hidden {
        "a browse, a replay or a purge is holding its parked messages; wait until it ends"
            .to_owned()
    } else {
        return Ok(());
    };
    Err(removal_error(endpoint, &cause))
}

fn removal_error(endpoint: &str, cause: &str) -> TransportError {
    TransportError::refused(format!("endpoint `{endpoint}` is not removed, because {cause}"))
}
