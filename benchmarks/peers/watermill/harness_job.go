// A port of plan.rs, load.rs and job.rs in ../../harness. Change them together.

package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	partitions        = 6
	fanOutSubscribers = 3
	keyCount          = 1000
	redeliveryDelay   = time.Second
	emptyOrderBytes   = 76
	lineBytes         = 94
)

type Plan struct {
	Broker      string `json:"broker"`
	Load        Load   `json:"load"`
	Timed       string `json:"timed"`
	Flow        string `json:"flow"`
	InFlight    int    `json:"in_flight"`
	Concurrency int    `json:"concurrency"`
	WorkMs      int    `json:"work_ms"`
	Failing     bool   `json:"failing"`
}

func (p Plan) subscribers() int {
	if p.Flow == "FanOut" {
		return fanOutSubscribers
	}
	return 1
}

func requireEnv(variable string) (string, error) {
	if value := os.Getenv(variable); value != "" {
		return value, nil
	}
	return "", fmt.Errorf("set %s, or use scripts/bench", variable)
}

type Load struct {
	Messages int    `json:"messages"`
	Bytes    int    `json:"bytes"`
	Shape    string `json:"shape"`
}

type Order struct {
	Number   int    `json:"number"`
	Customer string `json:"customer"`
	Paid     bool   `json:"paid"`
	Note     string `json:"note"`
	Lines    []Line `json:"lines"`
}

type Line struct {
	Sku         string `json:"sku"`
	Description string `json:"description"`
	Quantity    uint32 `json:"quantity"`
	UnitCents   uint64 `json:"unit_cents"`
}

func (o Order) key() string {
	return "key-" + strconv.Itoa(o.Number%keyCount)
}

func (l Load) order(number int) Order {
	payloadBytes, count := max(l.Bytes-emptyOrderBytes, 0), 0
	if l.Shape == "Lines" {
		count = payloadBytes / lineBytes
	}
	lines := make([]Line, count)
	for i := range lines {
		lines[i] = Line{"SKU-100234", "Stoneware mug, 350 ml, blue", 2, 1200}
	}
	return Order{number, "customer-42", false, strings.Repeat("x", payloadBytes-count*lineBytes), lines}
}

// send sends every order. Send n starts only after all sends up to n - inFlight are confirmed.
func (l Load) send(inFlight int, send func(Order) error) error {
	if inFlight == 1 {
		for number := range l.Messages {
			if err := send(l.order(number)); err != nil {
				return err
			}
		}
		return nil
	}
	// A goroutine per send would add the cost of growing a new stack to the library's result.
	pending, results := make([]chan int, inFlight), make([]chan error, inFlight)
	for slot := range inFlight {
		pending[slot], results[slot] = make(chan int, 1), make(chan error, 1)
		defer close(pending[slot])
		go func() {
			for number := range pending[slot] {
				results[slot] <- send(l.order(number))
			}
		}()
	}
	for number := range l.Messages + inFlight {
		if number >= inFlight {
			if err := <-results[number%inFlight]; err != nil {
				return err
			}
		}
		if number < l.Messages {
			pending[number%inFlight] <- number
		}
	}
	return nil
}

const (
	unseen uint32 = iota
	failed
	handled
)

var errFailed = errors.New("planned failure of a first attempt")

// Job tracks each order separately, so that a duplicate cannot hide a loss.
type Job struct {
	plan        Plan
	states      []atomic.Uint32
	remaining   atomic.Int64
	outOfOrder  atomic.Bool
	started     sync.Once
	stopwatch   Stopwatch
	rate        Sample
	ready, done chan struct{}
}

func newJob(plan Plan) *Job {
	total := plan.Load.Messages * plan.subscribers()
	job := &Job{plan: plan, states: make([]atomic.Uint32, total)}
	job.ready, job.done = make(chan struct{}), make(chan struct{})
	job.remaining.Store(int64(total))
	return job
}

// handle is one attempt. subscriber is 0, or the subscriber's number in a fan-out.
func (j *Job) handle(order Order, subscriber int) error {
	j.start()
	if j.plan.WorkMs > 0 {
		time.Sleep(time.Duration(j.plan.WorkMs) * time.Millisecond)
	}
	number := order.Number
	state := &j.states[subscriber*j.plan.Load.Messages+number]
	if j.plan.Failing && number%10 == 0 && state.CompareAndSwap(unseen, failed) {
		return errFailed
	}
	if j.plan.Flow == "Keyed" && number >= keyCount && j.states[number-keyCount].Load() != handled {
		j.outOfOrder.Store(true)
	}
	if state.Swap(handled) != handled && j.remaining.Add(-1) == 0 {
		j.rate = j.stopwatch.rate(j.plan.Load.Messages)
		close(j.done)
	}
	return nil
}

func (j *Job) start() {
	j.started.Do(func() { j.stopwatch = startStopwatch() })
}

func (j *Job) sample() (Sample, error) {
	if j.outOfOrder.Load() {
		return Sample{}, errors.New("the orders of a key were handled out of order")
	}
	select {
	case <-j.done:
		return j.rate, nil
	default:
		return Sample{}, fmt.Errorf("%d messages never arrived", j.remaining.Load())
	}
}
