//! A client's socket: the SASL handshake, and the read and write loops.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use fe2o3_amqp_types::primitives::{Array, Symbol};
use fe2o3_amqp_types::sasl::{SaslCode, SaslInit, SaslMechanisms, SaslOutcome};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::frames::{AMQP_FRAME, MAX_FRAME_BYTES, SASL_FRAME, encode_frame};
use super::state::{SharedState, State};
use crate::auth::{Claims, verify_plain};
use crate::error::{FRAMING, Result};
use crate::namespace::LockLoss;

const SASL_HEADER: &[u8; 8] = b"AMQP\x03\x01\x00\x00";
const AMQP_HEADER: &[u8; 8] = b"AMQP\x00\x01\x00\x00";
const IO_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a closed connection's socket waits for the client to finish.
const CLOSE_LINGER: Duration = Duration::from_secs(5);
/// Reading from a client pauses while this many bytes are waiting to be written to it.
const MAX_UNWRITTEN_BYTES: usize = 16 << 20;

pub async fn serve(
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
    state: SharedState,
) -> io::Result<()> {
    let mut input = BytesMut::new();
    let claims = timeout(IO_TIMEOUT, handshake(&mut socket, &mut input)).await??;
    let write_notify = Arc::new(Notify::new());
    let id = {
        let mut state = state.lock();
        state.service.activity.connections += 1;
        let id = state.service.activity.connections;
        state.connections.insert(id, Connection::new(id, claims, write_notify.clone()));
        id
    };
    let (read_half, write_half) = tokio::io::split(socket);
    let result = tokio::select! {
        result = run_read_loop(read_half, input, id, &state) => result,
        result = run_write_loop(write_half, &write_notify, id, &state) => result,
    };
    let state = &mut *state.lock();
    if let Some(mut connection) = state.connections.remove(&id) {
        connection.release_links(&mut state.service, LockLoss::Counted);
    }
    result
}

async fn handshake(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    input: &mut BytesMut,
) -> io::Result<Claims> {
    exchange_headers(socket, input, SASL_HEADER).await?;
    let offered = ["MSSBCBS", "PLAIN", "ANONYMOUS"].map(Symbol::from);
    send_sasl(socket, &SaslMechanisms { sasl_server_mechanisms: Array(offered.into()) }).await?;
    let init: SaslInit = loop {
        match next_frame(input, SASL_FRAME).map_err(|error| io::Error::other(error.text))? {
            Some((_, body)) => break serde_amqp::from_slice(&body).map_err(io::Error::other)?,
            None => read_more(socket, input).await?,
        }
    };
    let mut claims = Claims::default();
    let is_authenticated = match init.mechanism.as_str() {
        "MSSBCBS" | "ANONYMOUS" => true,
        "PLAIN" => {
            let claim = verify_plain(&init.initial_response.unwrap_or_default());
            claim.map(|claim| claims.put(String::new(), claim)).is_some()
        }
        _ => false,
    };
    let code = if is_authenticated { SaslCode::Ok } else { SaslCode::Auth };
    send_sasl(socket, &SaslOutcome { code, additional_data: None }).await?;
    if !is_authenticated {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    exchange_headers(socket, input, AMQP_HEADER).await?;
    Ok(claims)
}

async fn exchange_headers(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    input: &mut BytesMut,
    header: &[u8; 8],
) -> io::Result<()> {
    while input.len() < header.len() {
        read_more(socket, input).await?;
    }
    socket.write_all(header).await?;
    socket.flush().await?;
    if input.split_to(header.len()) != header[..] {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(())
}

async fn send_sasl(
    socket: &mut (impl AsyncWrite + Unpin),
    body: &impl serde::Serialize,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    encode_frame(&mut bytes, SASL_FRAME, 0, body, &[]);
    socket.write_all(&bytes).await?;
    socket.flush().await
}

async fn read_more(socket: &mut (impl AsyncRead + Unpin), input: &mut BytesMut) -> io::Result<()> {
    input.reserve(MAX_FRAME_BYTES);
    match socket.read_buf(input).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

/// Removes the first frame from `input` if it is complete. Returns its channel and body.
fn next_frame(input: &mut BytesMut, kind: u8) -> Result<Option<(u16, BytesMut)>> {
    let Some(mut header) = input.get(..8) else { return Ok(None) };
    let (size, offset) = (header.get_u32() as usize, usize::from(header.get_u8()) * 4);
    let valid = size <= MAX_FRAME_BYTES && (8..=size).contains(&offset) && header.get_u8() == kind;
    FRAMING.ensure(valid, "A frame is malformed, or larger than 65536 bytes.")?;
    let channel = header.get_u16();
    Ok((input.len() >= size).then(|| (channel, input.split_to(size).split_off(offset))))
}

async fn run_read_loop(
    mut socket: impl AsyncRead + Unpin,
    mut input: BytesMut,
    id: u64,
    state: &SharedState,
) -> io::Result<()> {
    loop {
        if process_frames(&mut state.lock(), id, &mut input) {
            read_more(&mut socket, &mut input).await?;
        } else {
            sleep(Duration::from_millis(10)).await;
        }
    }
}

/// Processes the complete frames in `input`. Returns whether the write buffer has capacity for more
/// responses.
fn process_frames(state: &mut State, id: u64, input: &mut BytesMut) -> bool {
    let Some(connection) = state.connections.get_mut(&id) else { return false };
    while !connection.closed
        && let Some(frame) = next_frame(input, AMQP_FRAME).transpose()
    {
        let service = &mut state.service;
        let result =
            frame.and_then(|(channel, body)| connection.process_frame(service, channel, &body));
        if let Err(error) = result {
            connection.close(service, Some(error));
        }
    }
    if connection.closed {
        input.clear();
    }
    let has_capacity = connection.peer.writer.unwritten.len() < MAX_UNWRITTEN_BYTES;
    state.dispatch();
    has_capacity
}

async fn run_write_loop(
    mut socket: impl AsyncWrite + Unpin,
    write_notify: &Notify,
    id: u64,
    state: &SharedState,
) -> io::Result<()> {
    loop {
        write_notify.notified().await;
        let (bytes, closed) = {
            let state = &mut *state.lock();
            let Some(connection) = state.connections.get_mut(&id) else { return Ok(()) };
            (connection.take_unwritten(&mut state.service), connection.closed)
        };
        let sent = async { socket.write_all(&bytes).await.and(socket.flush().await) };
        let sent = timeout(IO_TIMEOUT, sent).await?;
        if closed || sent.is_err() {
            // The read loop continues: frames that the client sent before disconnecting must be
            // processed, and closing with unread input would reset the socket and lose the close
            // frame.
            let _ = timeout(CLOSE_LINGER, socket.shutdown()).await;
            sleep(CLOSE_LINGER).await;
            return sent;
        }
    }
}
