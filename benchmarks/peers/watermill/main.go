// The benchmark target for Watermill: its router on GoChannel, RabbitMQ and Kafka.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
)

const (
	prefix          = "bench-watermill"
	keyMetadata     = "key"
	ordersSuffix    = "-orders"
	forwardedSuffix = "-forwarded"
)

var logger = watermill.NopLogger{}

// transport has the operations that differ between brokers.
type transport interface {
	message.Publisher
	// consume subscribes handle to topic, as one subscriber of the plan.
	consume(router *message.Router, topic string, subscriber int, handle message.NoPublishHandlerFunc) error
}

type watermillTarget struct {
	transport
	plan Plan
	// Orders are sent to the first topic, and handled on the last.
	topics []string
}

func main() {
	if err := printSample(open); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func open(plan Plan) (BenchTarget, error) {
	if len(os.Args) > 2 {
		return nil, errors.New("Watermill has no batch handler; pass only the plan")
	}
	s, name := &watermillTarget{plan: plan}, prefix
	if plan.Broker == "Kafka" {
		// Kafka deletes a topic in the background, so its name is not free at once.
		name += "-" + watermill.NewShortUUID()
	}
	s.topics = []string{name + ordersSuffix}
	if plan.Flow == "Forward" {
		s.topics = append(s.topics, name+forwardedSuffix)
	}
	var err error
	switch plan.Broker {
	case "Memory":
		s.transport, err = openMemory(plan)
	case "RabbitMq":
		s.transport, err = openRabbitMQ(plan, s.topics)
	case "Kafka":
		s.transport, err = openKafka(plan, s.topics)
	default:
		err = fmt.Errorf("%q is not Memory, RabbitMq or Kafka", plan.Broker)
	}
	return s, err
}

func (s *watermillTarget) Send(order Order) error {
	return s.publish(s.topics[0], order)
}

func (s *watermillTarget) publish(topic string, order Order) error {
	payload, err := json.Marshal(order)
	if err != nil {
		return err
	}
	msg := message.NewMessage(watermill.NewUUID(), payload)
	if s.plan.Flow == "Keyed" {
		msg.Metadata.Set(keyMetadata, order.key())
	}
	return s.Publish(topic, msg)
}

func (s *watermillTarget) Serve(job *Job) error {
	router, last := message.NewDefaultRouter(logger), s.topics[len(s.topics)-1]
	if s.plan.Flow == "Forward" {
		forward := func(order Order) error { job.start(); return s.publish(last, order) }
		if err := s.consume(router, s.topics[0], 0, s.handler(router, forward)); err != nil {
			return err
		}
	}
	for subscriber := range s.plan.subscribers() {
		handle := func(order Order) error { return job.handle(order, subscriber) }
		if err := s.consume(router, last, subscriber, s.handler(router, handle)); err != nil {
			return err
		}
	}
	go func() {
		<-router.Running()
		close(job.ready)
		<-job.done
		router.Close()
	}()
	return router.Run(context.Background())
}

// handler decodes each message and enforces the plan's concurrency, for which the router has no
// setting.
func (s *watermillTarget) handler(router *message.Router, handle func(Order) error) message.NoPublishHandlerFunc {
	semaphore := make(chan struct{}, s.plan.Concurrency)
	return func(msg *message.Message) error {
		if s.plan.WorkMs > 0 {
			// The router subscribes sequentially, and timing must not start until all have
			// subscribed.
			<-router.Running()
		}
		semaphore <- struct{}{}
		defer func() { <-semaphore }()
		var order Order
		if err := json.Unmarshal(msg.Payload, &order); err != nil {
			return err
		}
		return handle(order)
	}
}
