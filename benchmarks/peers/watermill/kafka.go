package main

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
)

const retrySuffix = "-retry"

type kafkaTopics struct {
	*kafka.Publisher
	plan    Plan
	brokers []string
	admin   sarama.ClusterAdmin
}

func openKafka(plan Plan, topics []string) (transport, error) {
	if plan.Failing && plan.Flow != "Plain" {
		return nil, errors.New("a failing plan requires flow Plain, because the single retry topic does not keep order")
	}
	url, err := requireEnv("SUREBUS_TEST_KAFKA")
	if err != nil {
		return nil, err
	}
	servers, _, _ := strings.Cut(strings.TrimPrefix(url, "kafka://"), "?")
	k := &kafkaTopics{plan: plan, brokers: strings.Split(servers, ",")}
	if k.admin, err = sarama.NewClusterAdmin(k.brokers, sarama.NewConfig()); err != nil {
		return nil, err
	}
	if err := k.deleteAll(); err != nil {
		return nil, err
	}
	if plan.Failing {
		topics = []string{topics[0], topics[0] + retrySuffix}
	}
	for _, topic := range topics {
		subscriber, err := k.subscriber("")
		if err != nil {
			return nil, err
		}
		if err := subscriber.SubscribeInitialize(topic); err != nil {
			return nil, err
		}
	}
	k.Publisher, err = kafka.NewPublisher(k.publisherConfig(), logger)
	return k, err
}

func (k *kafkaTopics) publisherConfig() kafka.PublisherConfig {
	client := kafka.DefaultSaramaSyncPublisherConfig()
	client.Producer.RequiredAcks = sarama.WaitForAll
	client.Producer.Idempotent = true
	// Sarama requires this of an idempotent producer.
	client.Net.MaxOpenRequests = 1
	// A batch is sent when it has the expected number of messages, or after a millisecond.
	if k.plan.Flow == "Forward" {
		client.Producer.Flush.Frequency, client.Producer.Flush.Messages = time.Millisecond, partitions
	} else if k.plan.Timed == "Send" && k.plan.InFlight > 1 {
		client.Producer.Flush.Frequency, client.Producer.Flush.Messages = time.Millisecond, k.plan.InFlight/2
	}
	config := kafka.PublisherConfig{Brokers: k.brokers, OverwriteSaramaConfig: client}
	if k.plan.Flow == "Keyed" {
		config.Marshaler = kafka.NewWithPartitioningMarshaler(func(_ string, msg *message.Message) (string, error) {
			return msg.Metadata.Get(keyMetadata), nil
		})
	} else {
		client.Producer.Partitioner = sarama.NewRoundRobinPartitioner
	}
	return config
}

// subscriber handles one message of each partition at a time. Sarama commits, every second, the
// offsets of those that were acked.
func (k *kafkaTopics) subscriber(group string) (*kafka.Subscriber, error) {
	client := kafka.DefaultSaramaSubscriberConfig()
	client.Consumer.Offsets.Initial = sarama.OffsetOldest
	return kafka.NewSubscriber(kafka.SubscriberConfig{
		Brokers:                k.brokers,
		ConsumerGroup:          group,
		OverwriteSaramaConfig:  client,
		InitializeTopicDetails: &sarama.TopicDetail{NumPartitions: partitions, ReplicationFactor: 1},
		NackResendSleep:        redeliveryDelay,
	}, logger)
}

func (k *kafkaTopics) consume(router *message.Router, topic string, subscriber int, handle message.NoPublishHandlerFunc) error {
	first, err := k.joinGroup(router, topic, subscriber, handle)
	if err != nil || !k.plan.Failing {
		return err
	}
	// A nack would stall the partition for the whole delay, so a failure waits in another topic.
	moveToRetryTopic, err := middleware.PoisonQueue(k.Publisher, topic+retrySuffix)
	if err != nil {
		return err
	}
	first.AddMiddleware(moveToRetryTopic)
	_, err = k.joinGroup(router, topic+retrySuffix, subscriber, func(msg *message.Message) error {
		failedAt, _ := kafka.MessageTimestampFromCtx(msg.Context())
		time.Sleep(time.Until(failedAt.Add(redeliveryDelay)))
		return handle(msg)
	})
	return err
}

func (k *kafkaTopics) joinGroup(router *message.Router, topic string, subscriber int, handle message.NoPublishHandlerFunc) (*message.Handler, error) {
	group := fmt.Sprint(topic, "-", subscriber)
	source, err := k.subscriber(group)
	if err != nil {
		return nil, err
	}
	return router.AddConsumerHandler(group, topic, source, handle), nil
}

func (k *kafkaTopics) deleteAll() error {
	groups, err := k.admin.ListConsumerGroups()
	if err != nil {
		return err
	}
	for group := range groups {
		if strings.HasPrefix(group, prefix) {
			// The members of a killed run stay until their session ends. A later run deletes their group.
			err := k.admin.DeleteConsumerGroup(group)
			if err != nil && !errors.Is(err, sarama.ErrNonEmptyGroup) && !errors.Is(err, sarama.ErrGroupIDNotFound) {
				return err
			}
		}
	}
	topics, err := k.admin.ListTopics()
	if err != nil {
		return err
	}
	for topic := range topics {
		if strings.HasPrefix(topic, prefix) {
			if err := k.admin.DeleteTopic(topic); err != nil && !errors.Is(err, sarama.ErrUnknownTopicOrPartition) {
				return err
			}
		}
	}
	return nil
}

func (k *kafkaTopics) Close() error {
	return errors.Join(k.Publisher.Close(), k.deleteAll(), k.admin.Close())
}
