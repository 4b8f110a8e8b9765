package main

import (
	"errors"
	"fmt"
	"maps"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
)

const delayQueue = prefix + "-wait"

type rabbitMQ struct {
	*amqp.Publisher
	plan Plan
	url  string
}

func openRabbitMQ(plan Plan, topics []string) (transport, error) {
	if plan.Failing && plan.Flow != "Plain" {
		return nil, errors.New("a failing plan requires flow Plain, because the delay queue dead-letters to a single queue")
	}
	url, err := requireEnv("SUREBUS_TEST_RABBITMQ")
	if err != nil {
		return nil, err
	}
	r := &rabbitMQ{plan: plan, url: url}
	if r.Publisher, err = amqp.NewPublisher(r.config(0), logger); err != nil {
		return nil, err
	}
	if err := r.deleteAll(); err != nil {
		return nil, err
	}
	for subscriber := range plan.subscribers() {
		for _, topic := range topics {
			if err := r.declare(r.config(subscriber), topic); err != nil {
				return nil, err
			}
		}
	}
	if plan.Failing {
		config := r.config(0)
		config.Queue.Arguments = deadLetterArguments(topics[0])
		config.Queue.Arguments["x-message-ttl"] = redeliveryDelay.Milliseconds()
		return r, r.declare(config, delayQueue)
	}
	return r, nil
}

func (r *rabbitMQ) config(subscriber int) amqp.Config {
	config := amqp.NewDurableQueueConfig(r.url)
	if r.plan.Flow == "FanOut" {
		config = amqp.NewDurablePubSubConfig(r.url, amqp.GenerateQueueNameTopicNameWithSuffix(fmt.Sprint(subscriber)))
	}
	config.Marshaler = textHeaders{}
	config.Queue.Arguments = amqp091.Table{"x-queue-type": "quorum"}
	if r.plan.Failing {
		// The Retry middleware would stall a subscription for each message that waits.
		config.Queue.Arguments = deadLetterArguments(delayQueue)
		config.Consume.NoRequeueOnNack = true
	}
	config.Publish.ConfirmDelivery = true
	// A channel carries one unconfirmed message at a time.
	config.Publish.ChannelPoolSize = max(r.plan.InFlight, r.plan.Concurrency)
	config.Consume.Qos.PrefetchCount = r.prefetch()
	return config
}

func deadLetterArguments(queue string) amqp091.Table {
	return amqp091.Table{
		"x-queue-type":              "quorum",
		"x-dead-letter-exchange":    "",
		"x-dead-letter-routing-key": queue,
		"x-dead-letter-strategy":    "at-least-once",
		"x-overflow":                "reject-publish",
	}
}

// subscriptionCount returns the number of subscriptions per subscriber. Each handles one message at
// a time.
func (r *rabbitMQ) subscriptionCount() int {
	if r.plan.Flow == "Keyed" {
		return 1
	}
	return r.plan.Concurrency
}

func (r *rabbitMQ) prefetch() int {
	switch {
	case r.plan.Flow == "Keyed":
		return 1000
	case r.plan.WorkMs > 0:
		return 4
	default:
		return 64
	}
}

func (r *rabbitMQ) consume(router *message.Router, topic string, subscriber int, handle message.NoPublishHandlerFunc) error {
	source, err := amqp.NewSubscriber(r.config(subscriber), logger)
	if err != nil {
		return err
	}
	for n := range r.subscriptionCount() {
		router.AddConsumerHandler(fmt.Sprint(topic, "-", subscriber, "-", n), topic, source, handle)
	}
	return nil
}

func (r *rabbitMQ) declare(config amqp.Config, topic string) error {
	subscriber, err := amqp.NewSubscriberWithConnection(config, logger, r.ConnectionWrapper)
	if err != nil {
		return err
	}
	return subscriber.SubscribeInitialize(topic)
}

// deleteAll deletes the queues of every plan, since AMQP cannot list queues.
func (r *rabbitMQ) deleteAll() error {
	channel, err := r.Connection().Channel()
	if err != nil {
		return err
	}
	defer channel.Close()
	queues := []string{delayQueue, prefix + ordersSuffix, prefix + forwardedSuffix}
	for subscriber := range fanOutSubscribers {
		queues = append(queues, fmt.Sprint(prefix, ordersSuffix, "_", subscriber))
	}
	for _, queue := range queues {
		if _, err := channel.QueueDelete(queue, false, false, false); err != nil {
			return err
		}
	}
	return channel.ExchangeDelete(prefix+ordersSuffix, false, false)
}

func (r *rabbitMQ) Close() error {
	return errors.Join(r.deleteAll(), r.Publisher.Close())
}

// textHeaders drops the headers that are not strings. The default marshaler refuses a message that
// has one, and RabbitMQ adds them to whatever a quorum queue redelivers or dead-letters.
type textHeaders struct{ amqp.DefaultMarshaler }

func (t textHeaders) Unmarshal(delivery amqp091.Delivery) (*message.Message, error) {
	maps.DeleteFunc(delivery.Headers, func(_ string, value any) bool {
		_, isText := value.(string)
		return !isText
	})
	return t.DefaultMarshaler.Unmarshal(delivery)
}
