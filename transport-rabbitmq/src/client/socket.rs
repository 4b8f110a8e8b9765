//! The socket under a lapin connection. It [sanitizes](super::frame_sanitizer) incoming frames, and
//! it can be aborted, which lapin never does when a broker stops responding.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use async_rs::{
    Runtime, Tokio,
    traits::Reactor,
    util::{DummyIO, RuntimeParts},
};
use futures_io::{AsyncRead, AsyncWrite};
use futures_util::Stream;
use lapin::{
    AsyncTcpStream, Connection, ConnectionProperties,
    protocol::constants::{FRAME_HEADER, FRAME_METHOD},
    tcp::{AMQPUriTcpExt, OwnedTLSConfig},
    uri::AMQPUri,
};
use tokio::runtime::Handle;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::frame_sanitizer::{sanitize_header_frame, sanitize_method_frame};

/// The size of the type, channel and payload size fields. The payload and a one-byte end marker
/// follow.
const FRAME_PREFIX_BYTES: usize = 7;

/// lapin rejects a larger payload, so such a frame is passed on without being buffered.
const MAX_PAYLOAD_BYTES: usize = 16 << 20;

/// Connects, and runs the socket and lapin's tasks on `handle`. Cancelling `abort_token` ends the
/// connection and its thread immediately.
pub(crate) async fn connect(
    host: AMQPUri,
    properties: ConnectionProperties,
    tls: OwnedTLSConfig,
    abort_token: CancellationToken,
    handle: Handle,
) -> lapin::Result<Connection> {
    let tokio_runtime = Tokio::default().with_handle(handle);
    let runtime = Runtime::new(RuntimeParts::new(
        tokio_runtime.clone(),
        SocketReactor(tokio_runtime.clone()),
    ));
    let tcp_runtime = Runtime::new(tokio_runtime);
    let open_socket = async move |host: AMQPUri, _| {
        let stream = host.connect_with_config_async(tls.as_ref(), &tcp_runtime).await?;
        Ok(AsyncTcpStream::Plain(Socket::new(stream, abort_token.clone())))
    };
    Connection::connector(host, runtime, open_socket, properties).await
}

struct Socket<S> {
    stream: S,
    abort_signal: Pin<Box<WaitForCancellationFutureOwned>>,
    /// The same token. Once it is cancelled, writes are discarded. Polling `abort_signal` in a
    /// write would replace the reader's waker, and the reader is what ends the connection.
    discard_writes: CancellationToken,
    /// The bytes that were read from `stream` and not yet returned to lapin.
    read_buffer: Vec<u8>,
    /// The number of bytes that lapin may read unchanged. It exceeds the length of `read_buffer`
    /// while a frame that needs no inspection is still arriving.
    validated_len: usize,
}

impl<S> Socket<S> {
    fn new(stream: S, abort_token: CancellationToken) -> Self {
        let discard_writes = abort_token.clone();
        Self {
            stream,
            discard_writes,
            abort_signal: Box::pin(abort_token.cancelled_owned()),
            read_buffer: Vec::new(),
            validated_len: 0,
        }
    }

    fn poll_aborted(&mut self, cx: &mut Context<'_>) -> bool {
        self.abort_signal.as_mut().poll(cx).is_ready()
    }

    /// Advances `validated_len` until it reaches an incomplete frame that needs inspection.
    fn sanitize_buffered_frames(&mut self) -> Option<()> {
        loop {
            let [kind, _, _, size @ ..] =
                *self.read_buffer.get(self.validated_len..)?.first_chunk::<FRAME_PREFIX_BYTES>()?;
            let (start, mut size) =
                (self.validated_len + FRAME_PREFIX_BYTES, u32::from_be_bytes(size) as usize);
            match kind {
                _ if size > MAX_PAYLOAD_BYTES => {}
                FRAME_METHOD => {
                    sanitize_method_frame(self.read_buffer.get_mut(start..start + size)?);
                }
                FRAME_HEADER => {
                    if let Some(payload) =
                        sanitize_header_frame(self.read_buffer.get(start..start + size)?)
                    {
                        let replaced = start - 4..start + size;
                        size = payload.len();
                        self.read_buffer.splice(
                            replaced,
                            (size as u32).to_be_bytes().into_iter().chain(payload),
                        );
                    }
                }
                _ => {}
            }
            self.validated_len = start.saturating_add(size).saturating_add(1);
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Socket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if self.poll_aborted(cx) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        while self.validated_len.min(self.read_buffer.len()) == 0 {
            let size = ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
            if size == 0 {
                return Poll::Ready(Ok(0));
            }
            self.read_buffer.extend_from_slice(&buffer[..size]);
            self.sanitize_buffered_frames();
        }
        let size = self.validated_len.min(self.read_buffer.len()).min(buffer.len());
        buffer[..size].copy_from_slice(&self.read_buffer[..size]);
        self.read_buffer.drain(..size);
        self.validated_len -= size;
        Poll::Ready(Ok(size))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Socket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.discard_writes.is_cancelled() {
            return Poll::Ready(Ok(bytes.len()));
        }
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.discard_writes.is_cancelled() {
            return Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()));
        }
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.stream).poll_close(cx) {
            Poll::Pending if self.poll_aborted(cx) => Poll::Ready(Ok(())),
            closed => closed,
        }
    }
}

/// A stub that gives lapin the type of [`Socket`]. lapin uses its reactor only for that type and
/// for timers.
#[derive(Clone, Debug)]
struct SocketReactor(Tokio);

impl Reactor for SocketReactor {
    type TcpStream = Socket<AsyncTcpStream<<Tokio as Reactor>::TcpStream>>;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn register<H>(
        &self,
        _: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        Err::<DummyIO, _>(io::ErrorKind::Unsupported.into())
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        std::future::ready(Err(io::ErrorKind::Unsupported.into()))
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        [&[kind, 0, 1], &(payload.len() as u32).to_be_bytes()[..], payload, b"\xce"].concat()
    }

    #[test]
    fn frames_are_rewritten_for_every_read_size() {
        let deliver = |key: &[u8]| [b"\0\x3c\0\x3c\x01c12345678\0\0\x02", key].concat();
        let header = [&[0; 12][..], b"\x04\0\x01\xff"].concat();
        let rewritten = sanitize_header_frame(&header).unwrap();
        // A body is never rewritten, even if it looks like a frame.
        let body = frame(3, &frame(FRAME_HEADER, &header));
        let message = |key, header| {
            [frame(FRAME_METHOD, &deliver(key)), frame(FRAME_HEADER, header), body.clone()].concat()
        };
        let (sent, expected) =
            (message(b"\xff\xfe", &header).repeat(3), message(b"??", &rewritten).repeat(3));

        for size in 1..=sent.len() {
            let mut socket = Socket::new(&sent[..], CancellationToken::new());
            let (mut buffer, mut read) = (vec![0; size], Vec::<u8>::new());
            let mut cx = Context::from_waker(Waker::noop());
            while let Poll::Ready(Ok(size @ 1..)) =
                Pin::new(&mut socket).poll_read(&mut cx, &mut buffer)
            {
                read.extend(&buffer[..size]);
            }
            assert_eq!(read, expected, "reads of {size}");
        }
    }

    #[test]
    fn fuzz_frames() {
        let header = [&[0; 12][..], b"\x24\0\0\0\0\x04\x01\xfft\x01\x01\xff"].concat();
        let method = frame(FRAME_METHOD, b"\0\x3c\0\x3c\x01c12345678\0\0\x02\xff\xfe");
        let stream = [method, frame(FRAME_HEADER, &header), frame(3, b"body")].concat();
        test_kit::fuzz(&[stream], |sent| {
            let mut socket = Socket::new(sent, CancellationToken::new());
            let (mut cx, mut buffer) = (Context::from_waker(Waker::noop()), [0; 16]);
            let read = || Pin::new(&mut socket).poll_read(&mut cx, &mut buffer);
            let mut reads = std::iter::repeat_with(read).take(sent.len() + 1000);
            assert!(
                reads.any(|poll| matches!(poll, Poll::Ready(Ok(0)))),
                "the socket never reached the end of the stream"
            );
        });
    }
}
