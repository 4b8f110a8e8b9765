//! The listeners, and the thread that runs them.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::amqp::{self, SharedState, State};
use crate::atom;
use crate::auth::Rights;
use crate::config::{Config, Ports};

const TICK_INTERVAL: Duration = Duration::from_millis(20);
const TICKS_PER_SWEEP: u64 = 5;
const TLS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);

/// A running namespace. It has its own thread, so a test's runtime and clock do not affect it.
/// Dropping it stops it.
pub struct StandIn {
    pub(crate) state: SharedState,
    ports: Ports,
    tls_ports: Option<Ports>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

#[derive(Clone, Copy)]
enum Protocol {
    Amqp,
    Http,
}

impl StandIn {
    /// Starts an empty namespace.
    ///
    /// # Errors
    /// If a port is taken, or the PEM text lacks a key or a certificate.
    pub fn start(config: Config) -> io::Result<Self> {
        let mut listeners = Vec::new();
        let mut bind = |requested: Ports, tls: Option<TlsAcceptor>| {
            let mut bind_port = |port, protocol| {
                let listener = std::net::TcpListener::bind((config.address, port))?;
                listener.set_nonblocking(true)?;
                let port = listener.local_addr()?.port();
                listeners.push((listener, protocol, tls.clone()));
                io::Result::Ok(port)
            };
            let amqp = bind_port(requested.amqp, Protocol::Amqp)?;
            io::Result::Ok(Ports { amqp, http: bind_port(requested.http, Protocol::Http)? })
        };
        let ports = bind(config.ports, None)?;
        let tls = config.tls_pem.as_deref().map(build_tls_acceptor).transpose()?;
        let tls_ports = tls.map(|tls| bind(Ports { amqp: 0, http: 0 }, Some(tls))).transpose()?;

        let state = Arc::new(Mutex::new(State::new(config)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        for (listener, protocol, tls) in listeners {
            runtime.spawn(listen(listener, protocol, tls, state.clone()));
        }
        runtime.spawn(run_timer_loop(state.clone()));
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("asb-standin".to_owned()).spawn(move || {
            let _ = runtime.block_on(stopped);
        })?;
        Ok(Self { state, ports, tls_ports, running: Some((stop, thread)) })
    }

    /// The plain listeners' ports.
    pub fn ports(&self) -> Ports {
        self.ports
    }

    /// The TLS listeners' ports, if there is a [`Config::tls_pem`].
    pub fn tls_ports(&self) -> Option<Ports> {
        self.tls_ports
    }

    /// A connection string for the plaintext listeners, with a key that has exactly `rights`.
    pub fn connection_string(&self, rights: Rights) -> String {
        let Ports { amqp, http } = self.ports;
        format!(
            "Endpoint=sb://127.0.0.1:{amqp};{};UseDevelopmentEmulator=true;\
             ManagementEndpoint=http://127.0.0.1:{http}",
            format_key_fields(rights)
        )
    }

    /// A connection string for the TLS listeners at `localhost`, if [`Config::tls_pem`] is set.
    pub fn tls_connection_string(&self, rights: Rights) -> Option<String> {
        let Ports { amqp, http } = self.tls_ports?;
        Some(format!(
            "Endpoint=sb://localhost:{amqp};{};ManagementEndpoint=https://localhost:{http}",
            format_key_fields(rights)
        ))
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn format_key_fields(rights: Rights) -> String {
    format!("SharedAccessKeyName={};SharedAccessKey={}", rights.key_name(), rights.key())
}

#[allow(deprecated, reason = "ring lacks post-quantum algorithms, which loopback does not need")]
fn build_tls_acceptor(pem: &str) -> io::Result<TlsAcceptor> {
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(io::Error::other)?;
    let chain: Result<_, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let chain = chain.map_err(io::Error::other)?;
    let config = ServerConfig::builder_with_provider(crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(io::Error::other)?;
    Ok(Arc::new(config).into())
}

async fn listen(
    listener: std::net::TcpListener,
    protocol: Protocol,
    tls: Option<TlsAcceptor>,
    state: SharedState,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(TICK_INTERVAL).await;
            continue;
        };
        let (tls, state) = (tls.clone(), state.clone());
        tokio::spawn(async move {
            socket.set_nodelay(true)?;
            match tls {
                Some(tls) => {
                    let socket = timeout(TLS_HANDSHAKE_TIMEOUT, tls.accept(socket)).await??;
                    serve(socket, protocol, state).await
                }
                None => serve(socket, protocol, state).await,
            }
        });
    }
}

async fn serve(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    protocol: Protocol,
    state: SharedState,
) -> io::Result<()> {
    match protocol {
        Protocol::Amqp => amqp::serve(socket, state).await,
        Protocol::Http => atom::serve(socket, state).await,
    }
}

async fn run_timer_loop(state: SharedState) {
    for tick in 0..=u64::MAX {
        sleep(TICK_INTERVAL).await;
        let mut state = state.lock();
        state.service.namespace.fire_timers();
        if tick.is_multiple_of(TICKS_PER_SWEEP) {
            state.service.namespace.delete_idle();
            state.sweep();
        }
        state.dispatch();
    }
}
