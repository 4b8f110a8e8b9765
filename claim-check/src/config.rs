//! Opens a store from its URL. No error quotes the URL, which may contain a secret.

use std::{str::FromStr, time::Duration};

use object_store::{
    ClientConfigKey, ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    azure::{AzureConfigKey, MicrosoftAzureBuilder},
    path::Path,
    prefix::PrefixStore,
};
use surebus_core::{Error, transport::Settings};
use url::Url;

use crate::blobs::Blobs;

const URL_FORMS: &str = "use file:///directory, s3://bucket/prefix or az://container/prefix";

/// Disables the client's default timeout of 30 seconds, since the claim check applies its own
/// `timeout`.
const CLIENT_TIMEOUT: &str = "1year";

impl Blobs {
    /// Opens the store at `file:///directory`, `s3://bucket/prefix` or `az://container/prefix`.
    ///
    /// A cloud store reads the `AWS_*` or `AZURE_*` environment variables of `object_store`. The
    /// same settings in the URL's query override them, and an unknown one is an error. This call
    /// makes no network request.
    ///
    /// If the process has no default rustls provider, this installs ring as the default.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        open_store(url)
    }
}

fn open_store(url: &str) -> Result<Blobs, Error> {
    let url = Url::parse(url)
        .map_err(|error| config_error(format_args!("cannot be parsed: {error}; {URL_FORMS}")))?;
    if !url.username().is_empty() || url.password().is_some() || url.port().is_some() {
        return Err(config_error(
            "has a user or a port; set credentials and `endpoint` in its query",
        ));
    }
    match (url.scheme(), url.host_str()) {
        ("file", None) if url.query().is_some() => {
            Err(config_error("has a query, but a directory takes no settings"))
        }
        ("file", None) => Blobs::local(
            url.to_file_path().map_err(|()| config_error("has no valid directory path"))?,
        ),
        ("s3", Some(bucket)) => {
            let builder = AmazonS3Builder::from_env()
                .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), CLIENT_TIMEOUT)
                .with_retry(retry_config());
            let builder = apply_query_settings(&url, builder, AmazonS3Builder::with_config)?;
            build_cloud_store(&url, || builder.with_bucket_name(bucket).build())
        }
        ("az", Some(container)) => {
            let builder = MicrosoftAzureBuilder::from_env()
                .with_config(AzureConfigKey::Client(ClientConfigKey::Timeout), CLIENT_TIMEOUT)
                .with_retry(retry_config());
            let builder = apply_query_settings(&url, builder, MicrosoftAzureBuilder::with_config)?;
            build_cloud_store(&url, || builder.with_container_name(container).build())
        }
        _ => Err(config_error(format_args!("has an unsupported scheme or host; {URL_FORMS}"))),
    }
}

fn config_error(cause: impl std::fmt::Display) -> Error {
    Error::Config(format!("the claim check's URL {cause}"))
}

/// Retries only brief failures. The bus handles a longer outage, and reports it in its health.
fn retry_config() -> RetryConfig {
    RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..Default::default() }
}

fn apply_query_settings<B, K: FromStr>(
    url: &Url,
    builder: B,
    set: fn(B, K, String) -> B,
) -> Result<B, Error> {
    let settings =
        Settings::parse("claim check", url.query().unwrap_or_default())?.take_all(|_| true);
    settings.into_iter().try_fold(builder, |builder, (name, value)| match name.parse() {
        Ok(key) => Ok(set(builder, key, value)),
        Err(_) => Err(config_error(format_args!(
            "has the unknown setting {name:?}; use object_store's names, such as `endpoint`"
        ))),
    })
}

fn build_cloud_store<S: ObjectStore>(
    url: &Url,
    build: impl FnOnce() -> object_store::Result<S>,
) -> Result<Blobs, Error> {
    // The HTTP client panics without a default provider, and object_store cannot pass it one. An
    // error means that the application has already installed one.
    #[allow(deprecated, reason = "the other provider would be a second one in the build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let prefix =
        Path::from_url_path(url.path()).map_err(|_| config_error("has an invalid prefix"))?;
    let store = build().map_err(|error| config_error(format_args!("is not usable: {error}")))?;
    Ok(Blobs { name: store.to_string(), ..Blobs::new(PrefixStore::new(store, prefix)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Opening a cloud store makes no request, but opening a local store creates its directory at
    /// any path.
    fn is_local_directory(url: &str) -> bool {
        Url::parse(url).is_ok_and(|url| {
            url.scheme() == "file" && url.host().is_none() && url.query().is_none()
        })
    }

    #[test]
    fn fuzz_url() {
        let samples = [
            "s3://bucket/a%20b/c?endpoint=http://s3.invalid:9000&allow_http=true&region=eu-west-1\
             &access_key_id=id&secret_access_key=s%2Fcret&connect_timeout=5s",
            "az://container/prefix?account_name=shop&access_key=c2VjcmV0&endpoint=https://az.invalid",
            "az://container?account_name=shop&sas_key=sv%3D2024%26sig%3Dx&user_agent=shop",
            "s3://user:password@[::1]:9000/..",
            "file://host/directory?region=none",
        ];
        test_kit::fuzz(&samples, |bytes| {
            let url = String::from_utf8_lossy(bytes);
            if !is_local_directory(&url) {
                drop(open_store(&url));
            }
        });
    }
}
