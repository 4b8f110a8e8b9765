//! SeaweedFS for S3, and Azurite for Azure Blob. Both always run natively, and start on first use.
//!
//! Every URL includes the endpoint and a static key, so that no client falls back to a default
//! endpoint or credential provider.

use base64::prelude::*;
use surebus_claim_check::object_store::{
    ClientOptions,
    azure::{AzureAccessKey, AzureAuthorizer, AzureCredential},
    client::{HttpConnector, HttpRequest, HttpRequestBody, ReqwestConnector},
};
use tokio::sync::OnceCell;

use super::instance::{Instance, ServerBuilder, ServerSpec};

const ACCOUNT: &str = "surebus";
pub const SECRET: &str = "only-for-the-tests";
pub const BUCKET: &str = "claims";

const S3: ServerSpec = ServerSpec {
    name: "s3",
    image: "",
    image_config_directory: "",
    image_env: &[],
    image_command: &[],
    image_ctl: "",
    image_setup_start_count: 0,
    ready_line: "",
};
const AZURITE: ServerSpec = ServerSpec { name: "azurite", ..S3 };

/// A server that all tests share.
pub struct Server {
    /// The host and port, as a URL.
    pub origin: String,
    format_url: fn(origin: &str, bucket: &str, secret: &str) -> String,
    _instance: Instance,
}

impl Server {
    /// The URL of a store in [`BUCKET`], under a prefix that no other test has.
    pub fn url(&self) -> String {
        self.url_with(&self.origin, BUCKET, SECRET)
    }

    pub fn url_with(&self, origin: &str, bucket: &str, secret: &str) -> String {
        let path = format!("{bucket}/test/{:016x}", fastrand::u64(..));
        (self.format_url)(origin.trim_end_matches('/'), &path, secret) + "&allow_http=true"
    }
}

/// Starts SeaweedFS on first use. It creates the bucket on an administrator's first put.
pub async fn get_s3_server() -> &'static Server {
    static SERVER: OnceCell<Server> = OnceCell::const_new();
    let start = async || {
        let (builder, port) = ServerBuilder::native(&S3);
        let credentials = serde_json::json!([{ "accessKey": ACCOUNT, "secretKey": SECRET }]);
        let identity = serde_json::json!({ "name": ACCOUNT, "credentials": credentials, "actions": ["Admin"] });
        builder.write_file("s3.json", &serde_json::json!({ "identities": [identity] }).to_string());
        let format_url = |origin: &str, path: &str, secret: &str| {
            format!(
                "s3://{path}?endpoint={origin}&region=us-east-1&access_key_id={ACCOUNT}&secret_access_key={secret}"
            )
        };
        let server =
            Server { origin: format_origin(port), format_url, _instance: builder.start().await };
        let store = surebus_claim_check::Blobs::from_url(&server.url()).unwrap();
        surebus::store::BlobStore::put(&store, "first", "put".into()).await.unwrap();
        server
    };
    SERVER.get_or_init(start).await
}

pub async fn get_azure_server() -> &'static Server {
    static SERVER: OnceCell<Server> = OnceCell::const_new();
    let start = async || {
        let (builder, port) = ServerBuilder::native(&AZURITE);
        builder.write_file("accounts", &format!("{ACCOUNT}:{}", BASE64_STANDARD.encode(SECRET)));
        let format_url = |origin: &str, path: &str, secret: &str| {
            let key = BASE64_STANDARD.encode(secret);
            format!(
                "az://{path}?endpoint={origin}/{ACCOUNT}&account_name={ACCOUNT}&credential_type=access_key&access_key={key}"
            )
        };
        let server =
            Server { origin: format_origin(port), format_url, _instance: builder.start().await };
        // Opening a store also installs the HTTP client's TLS provider.
        surebus_claim_check::Blobs::from_url(&server.url()).unwrap();
        create_container(&server.origin).await;
        server
    };
    SERVER.get_or_init(start).await
}

fn format_origin(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

async fn create_container(origin: &str) {
    let mut request = HttpRequest::new(HttpRequestBody::empty());
    *request.method_mut() = "PUT".parse().unwrap();
    *request.uri_mut() = format!("{origin}/{ACCOUNT}/{BUCKET}?restype=container").parse().unwrap();
    let key = AzureAccessKey::try_new(&BASE64_STANDARD.encode(SECRET)).unwrap();
    AzureAuthorizer::new(&AzureCredential::AccessKey(key), ACCOUNT)
        .try_authorize(&mut request)
        .unwrap();
    let client = ReqwestConnector::default().connect(&ClientOptions::new().with_allow_http(true));
    assert_eq!(client.unwrap().execute(request).await.unwrap().status(), 201);
}
