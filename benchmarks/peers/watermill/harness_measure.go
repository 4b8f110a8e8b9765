// A port of lib.rs, target.rs, measure.rs and sample.rs in ../../harness. Change them together.

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
)

const sampleTimeout = 180 * time.Second

// BenchTarget is a library, set up for one plan. Its methods have the contract of the Rust trait.
type BenchTarget interface {
	Send(Order) error
	Serve(*Job) error
	Close() error
}

type Sample struct {
	Value           float64  `json:"value"`
	P99             *float64 `json:"p99"`
	CPUUsPerMessage float64  `json:"cpu_us_per_message"`
	PeakMiB         float64  `json:"peak_mib"`
}

type Stopwatch struct {
	cpuBefore time.Duration
	startedAt time.Time
}

func startStopwatch() Stopwatch {
	cpu, _ := getResourceUsage()
	return Stopwatch{cpu, time.Now()}
}

func (s Stopwatch) rate(messages int) Sample {
	elapsed, count := time.Since(s.startedAt), float64(messages)
	cpu, peakMiB := getResourceUsage()
	return Sample{count / elapsed.Seconds(), nil, (cpu - s.cpuBefore).Seconds() * 1e6 / count, peakMiB}
}

// getResourceUsage returns this process's CPU time, and its peak resident memory as Linux reports
// it.
func getResourceUsage() (time.Duration, float64) {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		panic(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), float64(usage.Maxrss) / 1024
}

// printSample takes one sample of the plan that is the program's argument. Both are JSON.
func printSample(open func(Plan) (BenchTarget, error)) error {
	if len(os.Args) < 2 {
		return errors.New("pass a plan as JSON, or use scripts/bench")
	}
	var plan Plan
	if err := json.Unmarshal([]byte(os.Args[1]), &plan); err != nil {
		return fmt.Errorf("the plan is invalid JSON, or its \"timed\" is Latency, which this peer does not support: %w", err)
	}
	target, err := open(plan)
	if err != nil {
		return err
	}
	sample, err := measure(target, newJob(plan))
	if err := errors.Join(err, target.Close()); err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(sample)
}

func measure(target BenchTarget, job *Job) (Sample, error) {
	var sent Sample
	send := func() error { return job.plan.Load.send(job.plan.InFlight, target.Send) }
	sendThenServe := func() error {
		stopwatch := startStopwatch()
		if err := send(); err != nil {
			return err
		}
		sent = stopwatch.rate(job.plan.Load.Messages)
		return target.Serve(job)
	}
	var tasks []func() error
	switch job.plan.Timed {
	case "Send", "Drain":
		tasks = append(tasks, sendThenServe)
	case "EndToEnd":
		serve := func() error { return target.Serve(job) }
		tasks = append(tasks, serve, func() error { <-job.ready; job.start(); return send() })
	default:
		return Sample{}, fmt.Errorf("%q is not Send, Drain or EndToEnd", job.plan.Timed)
	}
	results, timeout := make(chan error, len(tasks)), time.After(sampleTimeout)
	for _, task := range tasks {
		go func() { results <- task() }()
	}
	for range tasks {
		select {
		case err := <-results:
			if err != nil {
				return Sample{}, err
			}
		case <-timeout:
			return Sample{}, fmt.Errorf("after %v, %d messages are missing", sampleTimeout, job.remaining.Load())
		}
	}
	sample, err := job.sample()
	if job.plan.Timed == "Send" {
		sample = sent
	}
	return sample, err
}
