//! Creates librdkafka clients, with the callbacks that they all have: logging, errors and tokens.

use rdkafka::{
    ClientContext,
    client::OAuthToken,
    config::{FromClientConfigAndContext, RDKafkaLogLevel},
    error::{KafkaError, RDKafkaErrorCode},
};
use surebus_core::transport::TransportError;

use crate::{
    config::{ConnectionConfig, Purpose, Token, TokenProvider},
    error::{build_creation_error, extract_error_code},
    mapping::to_epoch_millis,
};

/// Receives the errors that librdkafka reports for a client as a whole.
pub(crate) trait ErrorListener: Send + Sync + 'static {
    fn on_error(&self, _code: RDKafkaErrorCode, _reason: &str) {}
}

impl ErrorListener for () {}

pub(crate) struct ClientCallbacks<L> {
    token_provider: Option<TokenProvider>,
    pub(crate) listener: L,
}

impl<L: ErrorListener> ClientContext for ClientCallbacks<L> {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    /// Logs at debug level only: a relevant failure also arrives as an error, which the bus reports
    /// once.
    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        tracing::debug!(target: "librdkafka", facility, "{text}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(target: "librdkafka", "{reason}");
        self.listener.on_error(extract_error_code(&error), reason);
    }

    fn generate_oauth_token(
        &self,
        _: Option<&str>,
    ) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        let Token { value, principal, expires } =
            self.token_provider.as_ref().ok_or("no OAUTHBEARER token provider is set")?()?;
        Ok(OAuthToken {
            token: value,
            principal_name: principal,
            lifetime_ms: to_epoch_millis(expires),
        })
    }
}

pub(crate) fn create_client<L: ErrorListener, C: FromClientConfigAndContext<ClientCallbacks<L>>>(
    connection: &ConnectionConfig,
    purpose: Purpose<'_>,
    listener: L,
) -> Result<C, TransportError> {
    let context = ClientCallbacks { token_provider: connection.token_provider.clone(), listener };
    connection.build_client_config(purpose).create_with_context(context).map_err(|error| {
        let cause = match error {
            KafkaError::ClientCreation(cause) => cause,
            _ => "librdkafka refuses a value".into(),
        };
        build_creation_error(&cause)
    })
}
