//! The management API: ATOM entries over HTTP.

mod description;
mod duration;
mod routes;
mod rule;
mod xml;

use std::convert::Infallible;
use std::io;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::amqp::SharedState;
use crate::error::{ARGUMENT, ServiceError};

const MAX_BODY_BYTES: usize = 1 << 20;

pub async fn serve(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    state: SharedState,
) -> io::Result<()> {
    let service = service_fn(|request| respond(request, state.clone()));
    let mut server = http1::Builder::new();
    let connection =
        server.timer(TokioTimer::new()).serve_connection(TokioIo::new(socket), service);
    connection.await.map_err(io::Error::other)
}

async fn respond(
    request: Request<Incoming>,
    state: SharedState,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map(|body| body.to_bytes());

    let mut state = state.lock();
    state.service.activity.management_calls += 1;
    let body = body.as_deref().ok().and_then(|body| str::from_utf8(body).ok());
    let (status, document) = body
        .ok_or_else(|| ARGUMENT.error("The body is too large, or not UTF-8."))
        .and_then(|body| routes::route(&mut state.service, &head, body))
        .unwrap_or_else(|error| error_response(&state.service.record_error(error)));
    // Detach immediately, so that no link remains attached to a new entity of the same name.
    if head.method == hyper::Method::DELETE {
        state.sweep();
    }

    let content_type = if document.starts_with("<entry") {
        "application/atom+xml;type=entry;charset=utf-8"
    } else if document.starts_with("<feed") {
        "application/atom+xml;type=feed;charset=utf-8"
    } else {
        "application/xml; charset=utf-8"
    };
    let mut response = Response::new(Full::from(document));
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    Ok(response)
}

fn error_response(error: &ServiceError) -> (u16, String) {
    let status = error.condition.status;
    let detail = xml::element("Detail", format!("SubCode={status}00. {}", error.text));
    (status, format!("<Error><Code>{status}</Code>{detail}</Error>"))
}
