import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.Phaser;
import java.util.concurrent.TimeUnit;
import java.util.stream.LongStream;

/**
 * The Java peer. This class implements the command protocol in benches/pools/process.rs.
 * The program exits on any error or wrong result.
 */
final class Main {
    interface Call {
        void run(int id) throws SQLException;
    }

    /** One worker's calls in one sample. */
    private record WorkerStats(long calls, LongStream.Builder latencies, LongStream.Builder subsetLatencies) {}

    static final String WORKLOAD = System.getenv("BENCH_WORKLOAD");
    static final int WRITE_INTERVAL = readIntVariable("BENCH_WRITE_INTERVAL");
    private static final int THREADS = readIntVariable("BENCH_THREADS");
    private static final int ID_COUNT = readIntVariable("BENCH_ID_COUNT");
    // Reading the clock would cost as much as an empty checkout.
    private static final boolean RECORDS_LATENCY = !WORKLOAD.equals("checkout");
    // The subset is the write transactions.
    private static final boolean RECORDS_SUBSET = WORKLOAD.equals("mixed");

    // Threads are reused across samples, because HikariCP caches connections per thread.
    private static final ExecutorService workers = Executors.newFixedThreadPool(THREADS);
    private static final Phaser start = new Phaser(THREADS + 1);
    private static volatile boolean stopRequested;

    public static void main(String[] arguments) {
        try {
            runCommandLoop(new Hikari().call());
            System.exit(0);
        } catch (Exception error) {
            error.printStackTrace();
            System.exit(1);
        }
    }

    static int readIntVariable(String variable) {
        return Integer.parseInt(System.getenv(variable));
    }

    static boolean isWrite(int id) {
        return id % WRITE_INTERVAL == 0;
    }

    private static void runCommandLoop(Call call) throws Exception {
        System.out.println(ProcessHandle.current().pid());
        var commands = new BufferedReader(new InputStreamReader(System.in));
        List<WorkerStats> sample = List.of();
        for (String command; (command = commands.readLine()) != null; ) {
            boolean isSubset = command.equals("subset-latencies");
            if (isSubset || command.equals("latencies")) {
                var line = new StringBuilder();
                for (WorkerStats stats : sample) {
                    var latencies = isSubset ? stats.subsetLatencies() : stats.latencies();
                    latencies.build().forEach(time -> line.append(time).append(' '));
                }
                System.out.println(line);
            } else {
                long started = System.nanoTime();
                sample = runSample(call, Long.parseLong(command));
                long elapsed = System.nanoTime() - started;
                System.out.println(sample.stream().mapToLong(WorkerStats::calls).sum() + " " + elapsed);
            }
        }
    }

    private static List<WorkerStats> runSample(Call call, long nanoseconds) throws Exception {
        stopRequested = false;
        var running = new ArrayList<Future<WorkerStats>>();
        for (int worker = 0; worker < THREADS; worker++) {
            // Workers start at evenly spaced ids, so that they rarely update the same row.
            int id = worker * ID_COUNT / THREADS;
            running.add(workers.submit(() -> runWorker(call, id)));
        }
        start.arriveAndAwaitAdvance();
        TimeUnit.NANOSECONDS.sleep(nanoseconds);
        stopRequested = true;
        var results = new ArrayList<WorkerStats>();
        for (Future<WorkerStats> worker : running) {
            results.add(worker.get());
        }
        return results;
    }

    private static WorkerStats runWorker(Call call, int id) throws SQLException {
        var latencies = LongStream.builder();
        var subsetLatencies = LongStream.builder();
        long calls = 0;
        start.arriveAndAwaitAdvance();
        for (; calls == 0 || !stopRequested; calls++) {
            id = id == ID_COUNT ? 1 : id + 1;
            long started = RECORDS_LATENCY ? System.nanoTime() : 0;
            call.run(id);
            if (RECORDS_LATENCY) {
                long latency = System.nanoTime() - started;
                latencies.add(latency);
                if (RECORDS_SUBSET && isWrite(id)) {
                    subsetLatencies.add(latency);
                }
            }
        }
        return new WorkerStats(calls, latencies, subsetLatencies);
    }
}
