//! Reads the service's outcomes of settlements from the incoming frames.
//!
//! `fe2o3-amqp` discards the state of a disposition that settles a received delivery, so a throttled
//! completion would look like a successful one.

use std::{
    collections::{BTreeMap, HashMap},
    fmt, io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use fe2o3_amqp::types::{
    definitions::Role,
    messaging::DeliveryState,
    performatives::{Disposition, Performative},
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::oneshot,
};

use crate::{
    error::{ClientError, convert_rejection},
    mapping::try_decode,
};

const FRAME_HEADER_BYTES: usize = 8;
const AMQP_FRAME_TYPE: u8 = 0;
const FLOW_DESCRIPTOR: u8 = 0x13;
const TRANSFER_DESCRIPTOR: u8 = 0x14;

pub(crate) type OutcomeReceiver = oneshot::Receiver<Result<(), ClientError>>;

/// The receiving links of one connection, by the service's channel. Each has a session of its own.
#[derive(Default)]
pub(crate) struct Outcomes(Mutex<HashMap<u16, Arc<LinkOutcomes>>>);

/// The completions of one link that wait for an outcome, by delivery id.
#[derive(Default)]
pub(crate) struct LinkOutcomes {
    link_name: String,
    waiters: Mutex<BTreeMap<u32, oneshot::Sender<Result<(), ClientError>>>>,
}

impl Outcomes {
    /// Returns the entry of an attached link. If the link has ended, the entry yields no outcome.
    pub(crate) fn find_link(&self, link_name: &str) -> Arc<LinkOutcomes> {
        self.0.lock().values().find(|link| link.link_name == link_name).cloned().unwrap_or_default()
    }

    fn observe_frame(&self, channel: u16, body: &[u8]) {
        if matches!(body, [] | [0, 0x53, FLOW_DESCRIPTOR | TRANSFER_DESCRIPTOR, ..]) {
            return;
        }
        match try_decode::<Performative>(body) {
            Some(Performative::Attach(attach)) if attach.role == Role::Sender => {
                let link = LinkOutcomes { link_name: attach.name, waiters: Mutex::default() };
                self.0.lock().insert(channel, Arc::new(link));
            }
            Some(Performative::Disposition(disposition)) if disposition.role == Role::Sender => {
                if let Some(link) = self.0.lock().get(&channel) {
                    link.resolve_waiters(&disposition);
                }
            }
            _ => {}
        }
    }
}

impl LinkOutcomes {
    /// Call this before the completion of `delivery_id` is sent.
    pub(crate) fn register_waiter(&self, delivery_id: u32) -> OutcomeReceiver {
        let (sender, receiver) = oneshot::channel();
        self.waiters.lock().insert(delivery_id, sender);
        receiver
    }

    fn resolve_waiters(&self, disposition: &Disposition) {
        let outcome = match &disposition.state {
            Some(DeliveryState::Accepted(_)) => Ok(()),
            Some(DeliveryState::Rejected(rejected)) => Err(convert_rejection(rejected)),
            _ if !disposition.settled => return,
            // A settlement with no state confirms the state that the receiver sent.
            None => Ok(()),
            Some(_) => Err(ClientError::other("the outcome is neither `accepted` nor `rejected`")),
        };
        let (first, mut waiters) = (disposition.first, self.waiters.lock());
        let last = disposition.last.unwrap_or(first);
        // Delivery ids are serial numbers, so a range can wrap around.
        let ranges = if first <= last {
            [Some(first..=last), None]
        } else {
            [Some(first..=u32::MAX), Some(0..=last)]
        };
        for range in ranges.into_iter().flatten() {
            for (_, waiter) in waiters.extract_if(range, |_, _| true) {
                let _ = waiter.send(outcome.clone());
            }
        }
    }
}

/// A stream that passes each frame that is read from it to [`Outcomes`], and changes no byte.
pub(crate) struct ObservedStream<S> {
    stream: S,
    outcomes: Arc<Outcomes>,
    /// The start of an incomplete frame. The client's `max-frame-size` bounds it.
    buffer: Vec<u8>,
}

impl<S> ObservedStream<S> {
    pub(crate) fn new(stream: S, outcomes: &Arc<Outcomes>) -> Self {
        Self { stream, outcomes: Arc::clone(outcomes), buffer: Vec::new() }
    }

    fn observe_bytes(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
        let mut unread = &self.buffer[..];
        while let Some(&header) = unread.first_chunk::<FRAME_HEADER_BYTES>() {
            let [size @ .., data_offset, frame_type, channel_high, channel_low] = header;
            let is_protocol_header = size == *b"AMQP";
            let size = if is_protocol_header { 0 } else { u32::from_be_bytes(size) as usize };
            let Some((frame, rest)) = unread.split_at_checked(size.max(FRAME_HEADER_BYTES)) else {
                break;
            };
            if !is_protocol_header
                && frame_type == AMQP_FRAME_TYPE
                && let Some(body) = frame.get(usize::from(data_offset) * 4..)
            {
                self.outcomes.observe_frame(u16::from_be_bytes([channel_high, channel_low]), body);
            }
            unread = rest;
        }
        let consumed = self.buffer.len() - unread.len();
        self.buffer.drain(..consumed);
    }
}

/// The buffer can hold a payload, so it is left out.
impl<S> fmt::Debug for ObservedStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ObservedStream").finish_non_exhaustive()
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ObservedStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        self.observe_bytes(&buf.filled()[start..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ObservedStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use test_kit::fuzz;

    use super::*;

    /// A protocol header, a heartbeat, and the attach of the sending link `a` on channel 7.
    const ATTACH: &[u8] = b"AMQP\0\x01\0\0\0\0\0\x08\x02\0\0\0\
        \0\0\0\x13\x02\0\0\x07\0\x53\x12\xc0\x06\x03\xa1\x01a\x43\x42";
    /// Accepts the deliveries from `u32::MAX` to 0, and rejects delivery 1.
    const DISPOSITIONS: &[u8] = b"\
        \0\0\0\x1a\x02\0\0\x07\0\x53\x15\xc0\x0d\x05\x42\x70\xff\xff\xff\xff\x43\x41\0\x53\x24\x45\
        \0\0\0\x17\x02\0\0\x07\0\x53\x15\xc0\x0a\x05\x42\x52\x01\x40\x41\0\x53\x25\x45";

    #[test]
    fn outcomes_reach_their_waiters_for_every_read_size() {
        for read_size in 1..=DISPOSITIONS.len() {
            let outcomes = Arc::<Outcomes>::default();
            let mut stream = ObservedStream::new((), &outcomes);
            ATTACH.chunks(read_size).for_each(|bytes| stream.observe_bytes(bytes));
            let link = outcomes.find_link("a");
            let waiters = [u32::MAX, 0, 1, 2].map(|id| link.register_waiter(id));
            DISPOSITIONS.chunks(read_size).for_each(|bytes| stream.observe_bytes(bytes));
            let results = waiters.map(|mut waiter| Some(waiter.try_recv().ok()?.is_ok()));
            assert_eq!(results, [Some(true), Some(true), Some(false), None], "{read_size}");
        }
    }

    #[test]
    fn fuzz_frames() {
        fuzz(&[[ATTACH, DISPOSITIONS].concat()], |bytes| {
            let mut stream = ObservedStream::new((), &Arc::default());
            stream.observe_bytes(bytes);
            assert!(bytes.ends_with(&stream.buffer));
        });
    }
}
