//! Claims-based security (CBS): sends the service a token for each entity in use, and renews it
//! before it expires.

use std::{
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use serde_amqp::Value;
use surebus_core::transport::{Resource, ResourceCache};
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    context::ClientContext, rpc::RpcClient, session_factory::SessionFactory, token::TokenGuard,
};
use crate::{
    config::Credential,
    error::{Cause, ClientError},
    mapping::to_timestamp,
};

const CBS_NODE: &str = "$cbs";
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(30 * 60);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct TokenManager {
    context: Arc<ClientContext>,
    session_factory: SessionFactory,
    node: ResourceCache<String, RpcClient>,
    guards_by_entity: ResourceCache<String, WeakGuard>,
}

#[derive(Clone)]
struct WeakGuard(Weak<DropGuard>);

impl Resource for WeakGuard {
    fn is_open(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl TokenManager {
    pub(crate) fn new(context: Arc<ClientContext>, session_factory: SessionFactory) -> Self {
        Self {
            context,
            session_factory,
            node: ResourceCache::new(),
            guards_by_entity: ResourceCache::new(),
        }
    }

    /// Detects an invalid key at start-up, even if the bus has no link to open yet.
    pub(crate) async fn check_credential(&self) -> Result<(), ClientError> {
        let ClientContext { config, credential, .. } = &*self.context;
        // Only the scope of a key is known. Any other credential may be valid for just some entities.
        if !matches!(credential, Credential::Key { .. }) {
            return credential
                .get_token(&config.entity_uri(""))
                .await
                .map(drop)
                .map_err(ClientError::from);
        }
        match self.put_token(config.entity_path.as_deref().unwrap_or_default()).await {
            Err(error) if !matches!(error.cause, Cause::EntityNotFound | Cause::Invalid) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    pub(crate) async fn acquire_guard(
        self: &Arc<Self>,
        entity: &str,
    ) -> Result<TokenGuard, ClientError> {
        let (manager, entity) = (Arc::clone(self), entity.to_owned());
        self.context
            .run_in_background(async move { manager.get_or_create_guard(&entity).await })
            .await
    }

    async fn get_or_create_guard(
        self: &Arc<Self>,
        entity: &str,
    ) -> Result<TokenGuard, ClientError> {
        loop {
            let mut new_guard = None;
            let guard_slot = &mut new_guard;
            let open = || async move {
                let (expires_at, cancellation) =
                    (self.put_token(entity).await?, CancellationToken::new());
                let renewal_loop = Arc::clone(self).run_renewal_loop(entity.to_owned(), expires_at);
                tokio::spawn(cancellation.clone().run_until_cancelled_owned(renewal_loop));
                let guard = guard_slot.insert(Arc::new(cancellation.drop_guard()));
                Ok::<_, ClientError>(WeakGuard(Arc::downgrade(guard)))
            };
            // The last guard can be dropped between the lookup and the upgrade.
            if let Some(guard) = self.guards_by_entity.get_or_open(entity, open).await?.0.upgrade()
            {
                return Ok(guard);
            }
        }
    }

    /// Runs `call`. If that fails as unauthorized, sends a new token for `entity` and runs it once
    /// more. The service can discard a token when it closes an idle link, and a refused send would
    /// park the message.
    pub(crate) async fn retry_with_new_token<T, F: Future<Output = Result<T, ClientError>>>(
        self: &Arc<Self>,
        entity: &str,
        call: impl Fn() -> F,
    ) -> Result<T, ClientError> {
        match call().await {
            Err(error) if error.cause == Cause::Unauthorized => {
                let (manager, entity) = (Arc::clone(self), entity.to_owned());
                self.context
                    .run_in_background(async move { manager.put_token(&entity).await })
                    .await?;
                call().await
            }
            result => result,
        }
    }

    /// A credential may return the same token until shortly before it expires, so each renewal
    /// happens after half of the remaining lifetime.
    async fn run_renewal_loop(self: Arc<Self>, entity: String, mut expires_at: SystemTime) {
        let mut max_interval = MAX_RENEWAL_INTERVAL;
        loop {
            let remaining = expires_at.duration_since(SystemTime::now()).unwrap_or_default();
            sleep((remaining / 2).clamp(MIN_RENEWAL_INTERVAL, max_interval)).await;
            match self.put_token(&entity).await {
                Ok(new_expiry) => (expires_at, max_interval) = (new_expiry, MAX_RENEWAL_INTERVAL),
                Err(error) => {
                    let error =
                        error.to_transport_error(format_args!("renew the token for `{entity}`"));
                    if std::mem::replace(&mut max_interval, MAX_RETRY_INTERVAL)
                        != MAX_RETRY_INTERVAL
                    {
                        tracing::warn!(error = ?error.to_string(), entity, "CBS token renewal failed; retrying");
                    }
                }
            }
        }
    }

    /// Sends a token for `entity` to the service, and returns its expiry time.
    async fn put_token(&self, entity: &str) -> Result<SystemTime, ClientError> {
        let audience = self.context.config.entity_uri(entity);
        let token = self.context.credential.get_token(&audience).await?;
        let token_type = if token.is_jwt { "jwt" } else { "servicebus.windows.net:sastoken" };
        let properties = vec![
            ("type", token_type.into()),
            ("name", audience.into()),
            ("expiration", to_timestamp(token.expires_at).into()),
        ];
        let node = self
            .node
            .get_or_open(CBS_NODE, || RpcClient::open(&self.session_factory, CBS_NODE, None))
            .await;
        let node = node.map_err(ClientError::into_connection_error)?;
        let response = node.call("put-token", &properties, Value::String(token.text)).await;
        response.map_err(ClientError::into_credential_error)?;
        Ok(token.expires_at)
    }
}
