//! Receives the replies to a bus's requests. Every instance reads its application's whole reply
//! topic without joining a group, so that nothing has to be balanced, committed or cleaned up.

use std::{sync::Arc, time::Duration};

use rdkafka::{
    Offset, TopicPartitionList, consumer::Consumer, error::RDKafkaErrorCode as Code,
    producer::Producer as _,
};
use surebus_core::transport::{Envelope, Provisioning, ReplyReceiver, TransportError, async_trait};
use tokio::{sync::mpsc, time::timeout};

use crate::{
    client::{
        consumer::{KafkaConsumer, create_consumer},
        offsets::fetch_offset_range,
        propagation::{confirm_partition_count, require_topic},
    },
    config::Purpose,
    connection::Clients,
    error::{convert_error, extract_error_code, is_transient},
    mapping::{KeySource, decode_record},
    provision::provision_replies,
};

/// The capacity of the channel from the reader thread to the bus.
const MAX_BUFFERED_REPLIES: usize = 256;

/// The maximum time until the thread detects that the receiver was dropped. A reply ends a poll
/// immediately.
const POLL_TIMEOUT: Duration = Duration::from_millis(100);

const TOPIC_CHECK_INTERVAL: Duration = Duration::from_secs(5);

type ReplyResult = Result<Arc<Envelope>, TransportError>;

pub(crate) struct ReplyConsumer {
    topic: String,
    replies: mpsc::Receiver<ReplyResult>,
}

impl ReplyConsumer {
    pub(crate) async fn open(
        clients: &Arc<Clients>,
        mode: Provisioning,
    ) -> Result<Self, TransportError> {
        provision_replies(clients, mode).await?;
        let (sender, replies) = mpsc::channel(MAX_BUFFERED_REPLIES);
        let reader_sender = sender.clone();
        let partition_count =
            clients.run_blocking(move |clients| start_reader(clients, reader_sender)).await?;
        tokio::spawn(watch_reply_topic(Arc::clone(clients), partition_count, sender));
        Ok(Self { topic: clients.config.reply_topic.clone(), replies })
    }
}

#[async_trait]
impl ReplyReceiver for ReplyConsumer {
    fn address(&self) -> &str {
        &self.topic
    }

    async fn next(&mut self) -> ReplyResult {
        let stopped = || Err(TransportError::unavailable("the reply consumer has stopped"));
        self.replies.recv().await.unwrap_or_else(stopped)
    }

    async fn close(self: Box<Self>) {}
}

/// Starts reading at the topic's current end, and returns its partition count. Blocks.
fn start_reader(
    clients: &Clients,
    sender: mpsc::Sender<ReplyResult>,
) -> Result<i32, TransportError> {
    let topic = clients.config.reply_topic.clone();
    let read_error = |error| convert_error(format!("read topic `{topic}`"), &error);
    let client = create_consumer(clients, Purpose::ReadReplies(&topic))?;
    let (partition_count, mut ends) = (require_topic(clients, &topic)?, TopicPartitionList::new());
    for index in 0..partition_count {
        // `Offset::End` would be resolved later, and could skip the first reply.
        let end = fetch_offset_range(clients.producer()?.client(), &topic, index)?.end;
        ends.add_partition_offset(&topic, index, Offset::Offset(end)).map_err(read_error)?;
    }
    client.incremental_assign(&ends).map_err(read_error)?;
    clients.threads.spawn("replies", move || run_read_loop(&client, &topic, &sender))?;
    Ok(partition_count)
}

fn run_read_loop(client: &KafkaConsumer, topic: &str, sender: &mpsc::Sender<ReplyResult>) {
    while !sender.is_closed() {
        let reply = match client.poll(POLL_TIMEOUT) {
            Some(Ok(record)) => Ok(Arc::new(decode_record(&record, KeySource::Message))),
            // librdkafka looks for the coordinator even of a group that it never joins.
            Some(Err(error)) if extract_error_code(&error) == Code::GroupAuthorizationFailed => {
                continue;
            }
            Some(Err(error))
                if extract_error_code(&error) == Code::AutoOffsetReset || !is_transient(&error) =>
            {
                Err(convert_error(format!("read topic `{topic}`"), &error))
            }
            // The client resumes at the same offset, so no reply is missed.
            Some(Err(_)) | None => continue,
        };
        let _ = sender.blocking_send(reply);
    }
}

/// Fails the receiver once the topic is deleted or gains partitions, so that the bus opens another.
async fn watch_reply_topic(
    clients: Arc<Clients>,
    partition_count: i32,
    sender: mpsc::Sender<ReplyResult>,
) {
    while timeout(TOPIC_CHECK_INTERVAL, sender.closed()).await.is_err() {
        let result = clients
            .run_blocking(|clients| confirm_partition_count(clients, &clients.config.reply_topic))
            .await;
        if result.is_ok_and(|result| result != Some(partition_count)) {
            let topic = &clients.config.reply_topic;
            let cause = format!("topic `{topic}` was deleted, or has new partitions");
            let _ = sender.send(Err(TransportError::missing(cause))).await;
        }
    }
}
