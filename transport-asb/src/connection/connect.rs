//! Opens a connection: TCP, TLS, SASL and the AMQP handshake.

use std::{fmt::Debug, sync::Arc};

use fe2o3_amqp::{connection::ConnectionHandle, sasl_profile::SaslProfile};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use crate::{
    client::{ClientContext, Connection, ObservedStream, Outcomes},
    error::{Cause, ClientError, to_client_error},
    names::generate_link_name,
};

/// The service allows 5,000 links on a connection.
const MAX_CHANNEL_NUMBER: u16 = 4999;

/// Connects, and checks the credential. The socket and the tasks of the connection belong to the
/// runtime that polls this.
pub(super) async fn establish_connection(
    context: Arc<ClientContext>,
) -> Result<Arc<Connection>, ClientError> {
    let (connection_timeout, outcomes) =
        (context.config.connection_timeout, Arc::<Outcomes>::default());
    let handle = timeout(connection_timeout, open_socket_and_handshake(&context, &outcomes)).await;
    let handle = handle.map_err(|_| ClientError::no_response(connection_timeout))??;
    let connection = Connection::start(context, handle, outcomes);
    connection.token_manager.check_credential().await?;
    Ok(Arc::new(connection))
}

async fn open_socket_and_handshake(
    context: &ClientContext,
    outcomes: &Arc<Outcomes>,
) -> Result<ConnectionHandle<()>, ClientError> {
    let config = &context.config;
    let socket =
        TcpStream::connect((&*config.host, config.port)).await.map_err(ClientError::other)?;
    socket.set_nodelay(true).map_err(ClientError::other)?;
    if config.is_emulator {
        return open_amqp_connection(context, ObservedStream::new(socket, outcomes)).await;
    }
    let name = ServerName::try_from(config.host.clone())
        .map_err(|error| ClientError::new(Cause::Invalid, error))?;
    match TlsConnector::from(Arc::clone(&context.tls)).connect(name, socket).await {
        Ok(stream) => open_amqp_connection(context, ObservedStream::new(stream, outcomes)).await,
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => Err(ClientError::new(
            Cause::Invalid,
            format_args!(
                "{error}; check `cacertfile`, or for an emulator add `UseDevelopmentEmulator=true`"
            ),
        )),
        Err(error) => Err(ClientError::other(error)),
    }
}

/// SASL is anonymous. Authorization comes from the CBS token of each entity.
async fn open_amqp_connection(
    context: &ClientContext,
    stream: impl AsyncRead + AsyncWrite + Debug + Send + Unpin + 'static,
) -> Result<ConnectionHandle<()>, ClientError> {
    fe2o3_amqp::Connection::builder()
        .container_id(generate_link_name("bus"))
        .hostname(&*context.config.host)
        .sasl_profile(SaslProfile::Anonymous)
        .channel_max(MAX_CHANNEL_NUMBER)
        .idle_time_out(u32::try_from(context.config.idle_timeout.as_millis()).unwrap_or(u32::MAX))
        .open_with_stream(stream)
        .await
        .map_err(to_client_error)
}
