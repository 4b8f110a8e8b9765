//! A read-only client of the management plugin's HTTP API, for what AMQP does not expose.

use std::{collections::BTreeMap, error::Error as _, sync::Arc, time::Duration};

use lapin::uri::{AMQPScheme, AMQPUri};
use reqwest::{Client, Url, redirect::Policy};
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use rustls_platform_verifier::Verifier;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use surebus_core::{Error, transport::Certificates};

pub(crate) struct Management {
    base_url: Url,
    /// The source of the user, the password and the vhost.
    account: AMQPUri,
    certificates: Certificates,
    timeout: Duration,
    /// Built on first use, since most buses never call the API.
    client: tokio::sync::OnceCell<Client>,
}

#[derive(Deserialize)]
pub(crate) struct Binding {
    pub(crate) source: String,
    pub(crate) routing_key: String,
}

#[derive(Deserialize)]
pub(crate) struct QueueSettings {
    pub(crate) arguments: BTreeMap<String, Value>,
    /// The merged user policy and operator policy: an object, or an empty array.
    pub(crate) effective_policy_definition: Value,
}

impl Management {
    pub(crate) fn new(
        url: &str,
        account: &AMQPUri,
        certificates: Certificates,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let invalid =
            |cause: &str| Error::Config(format!("`management_url` in the RabbitMQ URL {cause}"));
        let base_url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base_url = base_url.ok_or_else(|| invalid("must have the form https://host:15671"))?;
        if !base_url.username().is_empty() || base_url.password().is_some() {
            return Err(invalid(
                "must not contain credentials; those of the AMQP connection are used",
            ));
        }
        if account.scheme == AMQPScheme::AMQPS && base_url.scheme() != "https" {
            return Err(invalid(
                "would send the password of an amqps:// URL in plain text; use https://",
            ));
        }
        Ok(Self {
            base_url,
            account: account.clone(),
            certificates,
            timeout,
            client: Default::default(),
        })
    }

    pub(crate) async fn fetch_exchange_type(&self, exchange: &str) -> Result<String, String> {
        #[derive(Deserialize)]
        struct Exchange {
            r#type: String,
        }
        let found: Exchange = self.fetch("exchanges", &[exchange], "disable_stats=true").await?;
        Ok(found.r#type)
    }

    pub(crate) async fn fetch_bindings(&self, queue: &str) -> Result<Vec<Binding>, String> {
        let mut bindings: Vec<Binding> = self.fetch("queues", &[queue, "bindings"], "").await?;
        // Every queue is bound to the default exchange.
        bindings.retain(|binding| !binding.source.is_empty());
        Ok(bindings)
    }

    /// With statistics enabled, the policy in the response would be several seconds old.
    pub(crate) async fn fetch_queue_settings(&self, queue: &str) -> Result<QueueSettings, String> {
        self.fetch("queues", &[queue], "disable_stats=true").await
    }

    /// The size of the ready messages at the last sample, or `None` if the broker has no sample.
    pub(crate) async fn fetch_ready_bytes(&self, queue: &str) -> Result<Option<u64>, String> {
        #[derive(Deserialize)]
        struct Statistics {
            message_bytes_ready: Option<u64>,
        }
        let found: Statistics = self.fetch("queues", &[queue], "").await?;
        Ok(found.message_bytes_ready)
    }

    async fn fetch<T: DeserializeOwned>(
        &self,
        collection: &str,
        path: &[&str],
        query: &str,
    ) -> Result<T, String> {
        let mut url = self.base_url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(["api", collection, &self.account.vhost]).extend(path);
        }
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        let build =
            async || self.build_client().map_err(|error| format!("cannot set up TLS: {error}"));
        let user = &self.account.authority.userinfo;
        let request = self.client.get_or_try_init(build).await?.get(url.clone());
        let request = request.basic_auth(&user.username, Some(&user.password));
        let body = async { request.send().await?.error_for_status()?.bytes().await }.await;
        let body = body.map_err(|error| {
            // reqwest's message names the request, and its innermost source names the cause.
            let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
            cause.map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
        })?;
        serde_json::from_slice(&body).map_err(|error| format!("cannot decode {url}: {error}"))
    }

    /// Trusts and presents the same certificates as the AMQP connections.
    fn build_client(&self) -> Result<Client, Box<dyn std::error::Error>> {
        let read_chain = |path| CertificateDer::pem_file_iter(path)?.collect::<Result<Vec<_>, _>>();
        let Certificates { ca, identity } = &self.certificates;
        #[allow(deprecated, reason = "the other provider would be a second one in the build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_safe_default_protocol_versions()?;
        let builder = if self.base_url.scheme() == "https" {
            let roots = ca.as_ref().map(read_chain).transpose()?.unwrap_or_default();
            let verifier = Verifier::new_with_extra_roots(roots, provider)?;
            builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
        } else {
            builder.with_root_certificates(rustls::RootCertStore::empty())
        };
        let tls = match identity {
            Some((certificate, key)) => builder.with_client_auth_cert(
                read_chain(certificate)?,
                PrivateKeyDer::from_pem_file(key)?,
            )?,
            None => builder.with_no_client_auth(),
        };
        let builder = Client::builder().tls_backend_preconfigured(tls).timeout(self.timeout);
        Ok(builder.redirect(Policy::none()).no_proxy().build()?)
    }
}
