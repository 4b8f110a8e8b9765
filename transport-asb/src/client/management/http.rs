//! The client of the HTTP API that creates, describes and deletes entities. Every call needs the
//! Manage right.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use reqwest::{Client, Method, header::HeaderValue, redirect::Policy};
use surebus_core::Error;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{
    description::{EntityDescription, MutableSettings},
    fence_leases::FenceLeases,
    spec::EntitySpec,
};
use crate::{
    client::{
        context::ClientContext,
        timeouts::{OPERATION_TIMEOUT, THROTTLE_RETRY_DELAY, THROTTLE_RETRY_TIMEOUT},
    },
    error::{Cause, ClientError, convert_http_error, parse_error_detail},
};

const API_VERSION: &str = "2021-05";
const PAGE_SIZE: usize = 100;
const MAX_CONCURRENT_REQUESTS: usize = 8;

pub(crate) struct ManagementClient {
    context: Arc<ClientContext>,
    client: Client,
    request_permits: Semaphore,
    /// Whether this bus lacks the Manage right, or only verifies.
    is_restricted: AtomicBool,
    pub(crate) fence_leases: FenceLeases,
}

impl ManagementClient {
    pub(crate) fn new(context: Arc<ClientContext>) -> Result<Self, Error> {
        let builder = Client::builder()
            .tls_backend_preconfigured((*context.tls).clone())
            .redirect(Policy::none())
            .connect_timeout(context.config.connection_timeout)
            .timeout(OPERATION_TIMEOUT);
        let builder = if context.config.is_emulator { builder.no_proxy() } else { builder };
        let client = builder.build().map_err(|error| {
            Error::Config(format!("cannot set up HTTP for Service Bus: {error}"))
        })?;
        Ok(Self {
            context,
            client,
            request_permits: Semaphore::new(MAX_CONCURRENT_REQUESTS),
            is_restricted: AtomicBool::new(false),
            fence_leases: FenceLeases::default(),
        })
    }

    pub(crate) fn set_restricted(&self, is_restricted: bool) {
        self.is_restricted.store(is_restricted, Ordering::Relaxed);
    }

    /// Awaits `call`, and returns `None` if this bus lacks the Manage right or only verifies. Once
    /// that is known, `call` is not started.
    pub(crate) async fn call_if_authorized<T>(
        &self,
        call: impl Future<Output = Result<T, ClientError>>,
    ) -> Result<Option<T>, ClientError> {
        if self.is_restricted.load(Ordering::Relaxed) {
            return Ok(None);
        }
        match call.await {
            Err(error) if error.cause == Cause::Unauthorized => {
                self.set_restricted(true);
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Option<EntityDescription>, ClientError> {
        match self.send_request(Method::GET, path, "enrich=false&", None).await {
            Ok(xml) => Ok(EntityDescription::parse_all(&xml)?.pop()),
            Err(error) if error.cause == Cause::EntityNotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns the entity at `path`, and creates it from `spec` if it is missing. Never changes an
    /// existing entity.
    pub(crate) async fn ensure(
        &self,
        path: &str,
        spec: &EntitySpec,
    ) -> Result<Option<EntityDescription>, ClientError> {
        let started_at = Instant::now();
        loop {
            if let Some(description) = self.get(path).await? {
                return Ok(Some(description));
            }
            match self.send_request(Method::PUT, path, "", Some(spec)).await {
                // Another process is creating this entity, or another one under the same topic.
                Err(error)
                    if error.cause == Cause::Conflict
                        && started_at.elapsed() < THROTTLE_RETRY_TIMEOUT =>
                {
                    sleep(THROTTLE_RETRY_DELAY / 4).await;
                }
                // A partitioned namespace overrides the requested settings, so the caller validates
                // this too.
                created => {
                    return Ok(EntityDescription::parse_all(&created?).unwrap_or_default().pop());
                }
            }
        }
    }

    /// Replaces `settings` of the entity at `path`, whose description is `current`.
    pub(crate) async fn update(
        &self,
        path: &str,
        current: &EntityDescription,
        settings: MutableSettings<'_>,
    ) -> Result<(), ClientError> {
        self.send_request(
            Method::PUT,
            path,
            "",
            Some(&EntitySpec::from_existing(current, settings)),
        )
        .await
        .map(drop)
    }

    pub(crate) async fn delete(&self, path: &str) -> Result<(), ClientError> {
        match self.send_request(Method::DELETE, path, "", None).await {
            Err(error) if error.cause != Cause::EntityNotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Lists every entity of `collection`, which is `queues` or `topics`.
    pub(crate) async fn list(
        &self,
        collection: &str,
    ) -> Result<Vec<EntityDescription>, ClientError> {
        let (path, mut descriptions) = (format!("$Resources/{collection}"), Vec::new());
        loop {
            let query = format!("$skip={}&$top={PAGE_SIZE}&", descriptions.len());
            let page = EntityDescription::parse_all(
                &self.send_request(Method::GET, &path, &query, None).await?,
            )?;
            if page.is_empty() {
                return Ok(descriptions);
            }
            descriptions.extend(page);
        }
    }

    async fn send_request(
        &self,
        method: Method,
        path: &str,
        query: &str,
        spec: Option<&EntitySpec>,
    ) -> Result<String, ClientError> {
        let _permit = self.request_permits.acquire().await;
        let started_at = Instant::now();
        // A conflict is transient, except in a creation, where it means that the entity exists.
        let is_creation = spec.is_some_and(|entity| !entity.is_update);
        let is_transient =
            |cause| cause == Cause::Throttled || (cause == Cause::Conflict && !is_creation);
        loop {
            match self.send_request_once(method.clone(), path, query, spec).await {
                Err(error)
                    if is_transient(error.cause)
                        && started_at.elapsed() < THROTTLE_RETRY_TIMEOUT =>
                {
                    sleep(THROTTLE_RETRY_DELAY).await;
                }
                result => return result,
            }
        }
    }

    async fn send_request_once(
        &self,
        method: Method,
        path: &str,
        query: &str,
        spec: Option<&EntitySpec>,
    ) -> Result<String, ClientError> {
        let config = &self.context.config;
        let url = format!("{}/{path}?{query}api-version={API_VERSION}", config.management_endpoint);
        let mut request = self
            .client
            .request(method, url)
            .header("Authorization", self.build_authorization(&config.management_endpoint).await?);
        if let Some(spec) = spec {
            request = request.header("Content-Type", "application/atom+xml").body(spec.to_xml());
            if spec.is_update {
                request = request.header("If-Match", "*");
            }
            for (header, target) in [
                ("ServiceBusSupplementaryAuthorization", &spec.forward_to),
                ("ServiceBusDlqSupplementaryAuthorization", &spec.forward_dead_letters_to),
            ] {
                if let Some(target) = target {
                    request = request.header(header, self.build_authorization(target).await?);
                }
            }
        }
        let response = request.send().await.map_err(convert_http_error)?;
        let status = response.status();
        let body = response.text().await.map_err(convert_http_error)?;
        if status.is_success() {
            Ok(body)
        } else {
            Err(ClientError::from_response("", status.as_u16(), &parse_error_detail(&body)))
        }
    }

    async fn build_authorization(&self, uri: &str) -> Result<HeaderValue, ClientError> {
        // A credential may hold a mutex while it fetches a token, and renewals need that mutex.
        let (context, uri) = (Arc::clone(&self.context), uri.to_owned());
        let token_request =
            async move { context.credential.get_token(&uri).await.map_err(ClientError::from) };
        let token = self.context.run_in_background(token_request).await?;
        let mut value = HeaderValue::try_from(token.into_authorization_header()).map_err(|_| {
            ClientError::new(Cause::Unauthorized, "the token is not a valid HTTP header value")
        })?;
        value.set_sensitive(true);
        Ok(value)
    }
}
