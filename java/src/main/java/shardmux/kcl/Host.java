package shardmux.kcl;

import java.io.IOException;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import software.amazon.kinesis.processor.ShardRecordProcessorFactory;

/** Reads shardmux's frames and hands each to its shard. It runs no code of the application, so nothing can block it. */
final class Host implements Runnable {
    /** How long processors get to end once shardmux has, and again once they are interrupted. */
    private static final long LAST_CALLS_SECONDS = 3;

    private final ShardRecordProcessorFactory factory;
    private final Connection connection;
    private final Map<Long, ShardWorker> bySession = new ConcurrentHashMap<>();
    /** The newest worker of each shard, until its thread has ended. */
    private final Map<String, ShardWorker> byShard = new HashMap<>();

    private int exitCode = 1;
    private Throwable failure;

    Host(ShardRecordProcessorFactory factory, Connection connection) {
        this.factory = factory;
        this.connection = connection;
    }

    @Override
    public void run() {
        try {
            for (Frame frame = connection.read(); frame != null; frame = connection.read()) {
                dispatch(frame);
            }
        } catch (IOException | RuntimeException | Error cause) {
            failure = cause;
        }
        connection.close();
        try {
            endWorkers();
            exitCode = connection.waitForExit();
        } catch (InterruptedException cause) {
            failure = cause;
        }
    }

    /** Call it once {@link #run} has returned. */
    int exitCode() {
        if (failure != null) {
            throw new ShardmuxException("the connection to shardmux has failed: " + failure, 1, failure);
        }
        return exitCode;
    }

    void failExitingWorkers() {
        bySession.values().forEach(ShardWorker::failIfExiting);
    }

    private void dispatch(Frame frame) throws IOException {
        switch (frame.type()) {
            case 'H':
            case 'R':
                return;
            case 'K':
                connection.completeCheckpoint(frame.readLong(), frame.readByte());
                return;
            case 'O':
                open(frame.readLong(), frame.readLong(), new ShardStart(frame));
                return;
            case 'B':
            case 'C':
                forward(frame.readLong(), frame.readLong(), frame);
                return;
            default:
                throw new IOException("a frame has the unknown type " + (int) frame.type());
        }
    }

    private void open(long call, long session, ShardStart start) {
        bySession.values().removeIf(ShardWorker::hasEnded);
        byShard.values().removeIf(ShardWorker::hasEnded);
        ShardWorker worker = new ShardWorker(factory, connection, session, start);
        worker.start(call, byShard.put(start.name(), worker));
        bySession.put(session, worker);
    }

    private void forward(long call, long session, Frame frame) {
        ShardWorker worker = bySession.get(session);
        if (worker == null || !worker.offer(call, frame)) {
            connection.sendFailure(call, "a call after the processor's end");
        }
    }

    private void endWorkers() throws InterruptedException {
        for (ShardWorker worker : bySession.values()) {
            worker.abandon();
        }
        joinWorkers();
        for (ShardWorker worker : bySession.values()) {
            worker.interrupt();
        }
        joinWorkers();
    }

    private void joinWorkers() throws InterruptedException {
        long deadline = System.nanoTime() + TimeUnit.SECONDS.toNanos(LAST_CALLS_SECONDS);
        for (ShardWorker worker : bySession.values()) {
            worker.join(deadline - System.nanoTime());
        }
    }
}
