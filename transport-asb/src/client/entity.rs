//! The AMQP operations of an entity's management node. None of them needs the Manage right.

use std::{sync::Arc, time::SystemTime};

use fe2o3_amqp::types::{messaging::message::__private::Serializable, primitives::SimpleValue};
use serde_amqp::{
    Value,
    primitives::{Array, Uuid},
};

use super::{amqp_connection::Connection, rpc::RpcClient, timeouts::SERVER_TIMEOUT};
use crate::{
    error::{Cause, ClientError},
    mapping::{AmqpMessage, read_timestamp},
};

/// A queue, a topic or a dead-letter queue, on one connection.
#[derive(Clone)]
pub(crate) struct Entity {
    pub(crate) connection: Arc<Connection>,
    pub(crate) path: Arc<str>,
    /// The session that its operations apply to, which this connection has locked.
    pub(crate) session: Option<Arc<str>>,
}

/// The lock on one message.
#[derive(Clone)]
pub(crate) struct LockToken {
    pub(crate) uuid: Uuid,
    /// The link that delivered the message. A request that names it resets its idle timeout.
    pub(crate) link_name: Arc<str>,
}

impl Entity {
    pub(crate) fn new(connection: &Arc<Connection>, path: impl Into<Arc<str>>) -> Self {
        Self { connection: Arc::clone(connection), path: path.into(), session: None }
    }

    /// Returns up to `count` encoded messages whose sequence numbers are at least `from_sequence`.
    /// Only an empty result means that there are no more.
    pub(crate) async fn peek(
        &self,
        from_sequence: i64,
        count: i32,
    ) -> Result<Vec<Vec<u8>>, ClientError> {
        let request =
            [("from-sequence-number", from_sequence.into()), ("message-count", count.into())];
        let reply = match self.call("peek-message", None, request).await {
            Err(error) if error.cause == Cause::MessageNotFound => return Ok(Vec::new()),
            reply => reply?,
        };
        let take_message = |entry| match take_field(entry, "message") {
            Value::Binary(bytes) => Ok(bytes.into_vec()),
            _ => Err(ClientError::other("an entry of the peek response has no `message`")),
        };
        into_items(take_field(reply, "messages")).into_iter().map(take_message).collect()
    }

    /// Whether the entity has any message, locked or not.
    pub(crate) async fn has_message(&self) -> Result<bool, ClientError> {
        Ok(!self.peek(0, 1).await?.is_empty())
    }

    /// Makes one round trip to the entity with no effect: a peek beyond its last message.
    pub(crate) async fn ping(&self) -> Result<(), ClientError> {
        self.peek(i64::MAX, 1).await.map(drop)
    }

    /// Schedules `message`, and returns the sequence number that cancels it.
    pub(crate) async fn schedule(&self, message: &AmqpMessage) -> Result<i64, ClientError> {
        let invalid = |error| ClientError::new(Cause::Invalid, error);
        let properties = message.properties.clone().unwrap_or_default();
        let id = serde_amqp::to_value(&properties.message_id).map_err(invalid)?;
        let bytes = serde_amqp::to_vec(&Serializable(message)).map_err(invalid)?;
        let session = properties.group_id.map(|id| ("session-id", id.into()));
        let entry = [("message-id", id), ("message", Value::Binary(bytes.into()))];
        let request =
            [("messages", Value::List(vec![build_map(entry.into_iter().chain(session))]))];
        let reply = self.call("schedule-message", None, request).await?;
        match into_items(take_field(reply, "sequence-numbers"))[..] {
            [Value::Long(sequence)] => Ok(sequence),
            _ => Err(ClientError::other("the schedule response has no sequence number")),
        }
    }

    pub(crate) async fn cancel_scheduled(&self, sequence: i64) -> Result<(), ClientError> {
        let request = [("sequence-numbers", Value::Array(Array(vec![sequence.into()])))];
        match self.call("cancel-scheduled-message", None, request).await {
            Err(error)
                if error.cause != Cause::MessageNotFound
                    && !error.is_cancellation_in_progress() =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Returns the new expiry time of each lock. One lost lock fails the whole call.
    pub(crate) async fn renew_locks(
        &self,
        locks: &[LockToken],
    ) -> Result<Vec<SystemTime>, ClientError> {
        let link_name = locks.first().map(|lock| &*lock.link_name);
        let reply = self.call("renew-lock", link_name, [build_lock_tokens_field(locks)]).await?;
        Ok(into_items(take_field(reply, "expirations")).iter().filter_map(read_timestamp).collect())
    }

    /// Returns the new expiry time of the session lock that `link_name` holds.
    pub(crate) async fn renew_session_lock(
        &self,
        link_name: &str,
    ) -> Result<Option<SystemTime>, ClientError> {
        let reply = self.call("renew-session-lock", Some(link_name), []).await?;
        Ok(read_timestamp(&take_field(reply, "expiration")))
    }

    /// Whether this subscription has a rule. Without one it receives no message.
    pub(crate) async fn has_rule(&self) -> Result<bool, ClientError> {
        let request = [("top", Value::Int(1)), ("skip", Value::Int(0))];
        let reply = self.call("enumerate-rules", None, request).await?;
        Ok(!into_items(take_field(reply, "rules")).is_empty())
    }

    /// Needs only the lock, and not the link that delivered the message.
    pub(crate) async fn complete(&self, lock: &LockToken) -> Result<(), ClientError> {
        self.update_disposition(lock, "completed", Vec::new()).await
    }

    /// Moves the message to the dead-letter queue, with `properties` added to its own.
    pub(crate) async fn dead_letter(
        &self,
        lock: &LockToken,
        reason: &str,
        description: &str,
        properties: &[(String, String)],
    ) -> Result<(), ClientError> {
        let mut details = vec![
            ("deadletter-reason", reason.into()),
            ("deadletter-description", description.into()),
        ];
        if !properties.is_empty() {
            let properties =
                properties.iter().map(|(name, value)| (&**name, value.as_str().into()));
            details.push(("properties-to-modify", build_map(properties)));
        }
        self.update_disposition(lock, "suspended", details).await
    }

    async fn update_disposition(
        &self,
        lock: &LockToken,
        status: &str,
        mut request: Vec<(&str, Value)>,
    ) -> Result<(), ClientError> {
        request.extend([
            ("disposition-status", status.into()),
            build_lock_tokens_field(std::slice::from_ref(lock)),
        ]);
        self.call("update-disposition", Some(&lock.link_name), request).await.map(drop)
    }

    async fn call(
        &self,
        operation: &str,
        link_name: Option<&str>,
        request: impl IntoIterator<Item = (&str, Value)>,
    ) -> Result<Value, ClientError> {
        let server_timeout = SimpleValue::Uint(SERVER_TIMEOUT.as_millis() as u32);
        let mut properties = vec![("com.microsoft:server-timeout", server_timeout)];
        properties.extend(link_name.map(|name| ("associated-link-name", name.into())));
        let session = self.session.as_deref().map(|id| ("session-id", id.into()));
        let request = build_map(request.into_iter().chain(session));
        let operation = format!("com.microsoft:{operation}");
        let call = || async {
            self.get_management_node().await?.call(&operation, &properties, request.clone()).await
        };
        self.connection.token_manager.retry_with_new_token(&self.path, call).await
    }

    pub(crate) async fn get_management_node(&self) -> Result<RpcClient, ClientError> {
        let entity = self.clone();
        self.connection
            .context
            .run_in_background(async move { entity.get_or_open_management_node().await })
            .await
    }

    async fn get_or_open_management_node(&self) -> Result<RpcClient, ClientError> {
        let Connection { management_nodes, token_manager, session_factory, .. } = &*self.connection;
        let open = || async {
            let token_guard = token_manager.acquire_guard(&self.path).await?;
            RpcClient::open(
                session_factory,
                &format!("{}/$management", self.path),
                Some(token_guard),
            )
            .await
        };
        management_nodes.get_or_open(&*self.path, open).await
    }
}

fn build_lock_tokens_field(locks: &[LockToken]) -> (&'static str, Value) {
    let uuids = locks.iter().map(|lock| Value::Uuid(lock.uuid.clone()));
    ("lock-tokens", Value::Array(Array(uuids.collect())))
}

fn build_map<'a>(entries: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    Value::Map(entries.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

fn take_field(map: Value, name: &str) -> Value {
    let Value::Map(mut map) = map else { return Value::Null };
    map.swap_remove(&Value::from(name)).unwrap_or(Value::Null)
}

fn into_items(value: Value) -> Vec<Value> {
    match value {
        Value::List(items) | Value::Array(Array(items)) => items,
        _ => Vec::new(),
    }
}
