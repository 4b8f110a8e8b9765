//! The methods that make requests.

use std::time::Duration;

use super::handle::Bus;
use crate::{
    message::Request,
    request::{RequestError, send_request},
    send::SendOptions,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

impl Bus {
    /// Sends `request` to `endpoint`, and waits up to 30 seconds for the result of its
    /// [responder](crate::Handler::responder).
    ///
    /// A request that has not started by its deadline is not run, and goes to `_skipped`.
    pub async fn request<M: Request>(
        &self,
        endpoint: &str,
        request: &M,
    ) -> Result<M::Response, RequestError<M>> {
        self.request_with(endpoint, request, SendOptions::new(), DEFAULT_TIMEOUT).await
    }

    /// Like [`request`](Self::request), with options and a `timeout` of up to a year, which covers
    /// connecting, sending and waiting.
    pub async fn request_with<M: Request>(
        &self,
        endpoint: &str,
        request: &M,
        options: SendOptions,
        timeout: Duration,
    ) -> Result<M::Response, RequestError<M>> {
        let listener = &self.components().reply_listener;
        send_request(self.producer(), listener, endpoint, request, options, timeout).await
    }
}
