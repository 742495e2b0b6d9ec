package shardmux.kcl;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.locks.LockSupport;
import software.amazon.kinesis.processor.ShardRecordProcessorFactory;

/**
 * Takes the place of KCL's scheduler. It starts shardmux as a child, and runs a processor for each shard in this JVM.
 *
 * <pre>
 * new Scheduler(factory, "--config", "app.properties").run();
 * </pre>
 */
public final class Scheduler implements Runnable {
    /** The exit code of a bounded run that was stopped before its goal. */
    private static final int UNFINISHED = 5;

    private final ShardRecordProcessorFactory factory;
    private final List<String> arguments;
    private final AtomicBoolean hasRun = new AtomicBoolean();
    private final CompletableFuture<Void> stopRequested = new CompletableFuture<>();
    private final CompletableFuture<Boolean> ended = new CompletableFuture<>();
    private volatile Host host;

    /**
     * Nothing starts before {@link #run}.
     *
     * @param factory makes a processor for each shard
     * @param arguments those of {@code shardmux run}, such as {@code "--config", "app.properties"}
     */
    public Scheduler(ShardRecordProcessorFactory factory, String... arguments) {
        this.factory = Objects.requireNonNull(factory, "factory");
        this.arguments = new ArrayList<>(Arrays.asList(arguments));
    }

    /**
     * Runs until a graceful shutdown is done, or a bounded run has reached its goal. SIGTERM and an interrupt each start
     * a graceful shutdown.
     *
     * @throws ShardmuxException if shardmux fails
     */
    @Override
    public void run() {
        int code = runToExit();
        if (code != 0 && !(code == UNFINISHED && stopRequested.isDone())) {
            throw new ShardmuxException("shardmux has exited with " + code + "; its message is on stderr", code, null);
        }
    }

    /**
     * Gives each processor {@code shutdownRequested}, and stores the checkpoints. A processor may call it, but must not
     * wait for the result, since the shutdown waits for that processor.
     *
     * @return completes once {@link #run} is done, with whether the stop was clean
     */
    public CompletableFuture<Boolean> startGracefulShutdown() {
        stopRequested.complete(null);
        // A copy, so that a caller who cancels it does not cut our own wait short.
        return hasRun.get() ? ended.thenApply(isClean -> isClean) : CompletableFuture.completedFuture(true);
    }

    int runToExit() {
        if (hasRun.getAndSet(true)) {
            throw new IllegalStateException("a Scheduler runs only once");
        }
        Thread hook = new Thread(this::stopWithTheJvm, "shardmux shutdown");
        Runtime.getRuntime().addShutdownHook(hook);
        int code = 1;
        try {
            code = stopRequested.isDone() ? 0 : serve();
            return code;
        } catch (IOException cause) {
            throw new ShardmuxException(cause.getMessage(), code, cause);
        } finally {
            ended.complete(code == 0 || code == UNFINISHED);
            try {
                Runtime.getRuntime().removeShutdownHook(hook);
            } catch (IllegalStateException isShuttingDown) {
                // The hook is running, and ends now.
            }
        }
    }

    private void stopWithTheJvm() {
        stopRequested.complete(null);
        while (!ended.isDone()) {
            if (host != null) {
                host.failExitingWorkers();
            }
            LockSupport.parkNanos(TimeUnit.MILLISECONDS.toNanos(50));
        }
    }

    private int serve() throws IOException {
        // A lambda's class gets another suffix in each run.
        String program = factory.getClass().getName().split("\\$\\$", 2)[0];
        Connection connection = Connection.start(program, arguments);
        stopRequested.thenRun(connection::sendStop);
        host = new Host(factory, connection);
        // A read from a pipe cannot be interrupted, so it has a thread of its own.
        Thread reader = new Thread(host, "shardmux reader");
        reader.start();
        boolean wasInterrupted = false;
        while (reader.isAlive()) {
            try {
                reader.join();
            } catch (InterruptedException interrupt) {
                wasInterrupted = true;
                stopRequested.complete(null);
            }
        }
        if (wasInterrupted) {
            Thread.currentThread().interrupt();
        }
        return host.exitCode();
    }
}
