// The Go peers: database/sql on pgx, and pgxpool. This file implements the command protocol in
// benches/pools/process.rs. The program exits on any error or wrong result.
package main

import (
	"bufio"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

var (
	url           = os.Getenv("BENCH_URL")
	workload      = os.Getenv("BENCH_WORKLOAD")
	variant       = os.Getenv("BENCH_VARIANT")
	statements    = strings.Split(os.Getenv("BENCH_SQL"), ";")
	itemName      = os.Getenv("BENCH_NAME")
	threads       = readIntVariable("BENCH_THREADS")
	size          = readIntVariable("BENCH_SIZE")
	connections   = readIntVariable("BENCH_CONNECTIONS")
	idCount       = readIntVariable("BENCH_ID_COUNT")
	writeInterval = readIntVariable("BENCH_WRITE_INTERVAL")
)

// One worker's calls in one sample.
type workerStats struct {
	calls     int
	latencies []time.Duration
	// The latencies of the write transactions in the workload "mixed".
	subsetLatencies []time.Duration
}

func main() {
	open := map[string]func() func(int32){"database-sql": openDatabaseSQL, "pgxpool": openPgxpool}
	call := open[os.Getenv("BENCH_IMPLEMENTATION")]()
	fmt.Println(os.Getpid())

	var sample workerStats
	for commands := bufio.NewScanner(os.Stdin); commands.Scan(); {
		if commands.Text() == "latencies" {
			printLatencies(sample.latencies)
			continue
		}
		if commands.Text() == "subset-latencies" {
			printLatencies(sample.subsetLatencies)
			continue
		}
		started := time.Now()
		sample = runSample(call, time.Duration(must(strconv.ParseInt(commands.Text(), 10, 64))))
		fmt.Println(sample.calls, time.Since(started).Nanoseconds())
	}
}

func printLatencies(latencies []time.Duration) {
	fmt.Println(strings.Trim(fmt.Sprintf("%d", latencies), "[]"))
}

func isWrite(id int32) bool {
	return id%writeInterval == 0
}

// In the workload "mixed", the first statement is the UPDATE and the others are the reads.
func selectRead(id int32) string {
	reads := statements[1:]
	return reads[int(id-id/writeInterval)%len(reads)]
}

func runSample(call func(int32), duration time.Duration) (total workerStats) {
	var stopRequested atomic.Bool
	results := make(chan workerStats)
	for worker := int32(0); worker < threads; worker++ {
		// Workers start at evenly spaced ids, so that they rarely update the same row.
		go func(id int32) { results <- runWorker(call, id, &stopRequested) }(worker * idCount / threads)
	}
	time.Sleep(duration)
	stopRequested.Store(true)
	for worker := int32(0); worker < threads; worker++ {
		part := <-results
		total.calls += part.calls
		total.latencies = append(total.latencies, part.latencies...)
		total.subsetLatencies = append(total.subsetLatencies, part.subsetLatencies...)
	}
	return total
}

func runWorker(call func(int32), id int32, stopRequested *atomic.Bool) (stats workerStats) {
	recordsSubset := workload == "mixed"
	for ; stats.calls == 0 || !stopRequested.Load(); stats.calls++ {
		if id++; id > idCount {
			id = 1
		}
		started := time.Now()
		call(id)
		latency := time.Since(started)
		stats.latencies = append(stats.latencies, latency)
		if recordsSubset && isWrite(id) {
			stats.subsetLatencies = append(stats.subsetLatencies, latency)
		}
	}
	return stats
}

func readIntVariable(variable string) int32 {
	return int32(must(strconv.Atoi(os.Getenv(variable))))
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
