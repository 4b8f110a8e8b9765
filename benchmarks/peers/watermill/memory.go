package main

import (
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
)

type memory struct{ *gochannel.GoChannel }

func openMemory(plan Plan) (transport, error) {
	if plan.Timed != "EndToEnd" || plan.Flow == "Keyed" || plan.Failing {
		return nil, errors.New("GoChannel has no backlog, ordering or delay here; the plan must be EndToEnd, not Keyed and not failing")
	}
	// Blocking handles one message at a time, which is faster for small ones. Otherwise each message
	// waits in goroutines of its own, with no bound and in no order, whatever the buffer.
	blocking := plan.Load.Bytes < 512 && plan.WorkMs == 0
	config := gochannel.Config{OutputChannelBuffer: 1024, BlockPublishUntilSubscriberAck: blocking}
	return memory{gochannel.NewGoChannel(config, logger)}, nil
}

func (m memory) consume(router *message.Router, topic string, subscriber int, handle message.NoPublishHandlerFunc) error {
	router.AddConsumerHandler(fmt.Sprint(topic, "-", subscriber), topic, m.GoChannel, handle)
	return nil
}
