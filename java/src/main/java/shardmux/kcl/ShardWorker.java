package shardmux.kcl;

import java.time.Instant;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import software.amazon.kinesis.lifecycle.events.InitializationInput;
import software.amazon.kinesis.lifecycle.events.LeaseLostInput;
import software.amazon.kinesis.lifecycle.events.ProcessRecordsInput;
import software.amazon.kinesis.lifecycle.events.ShardEndedInput;
import software.amazon.kinesis.lifecycle.events.ShutdownRequestedInput;
import software.amazon.kinesis.processor.ShardRecordProcessor;
import software.amazon.kinesis.processor.ShardRecordProcessorFactory;

/** One processor, and the thread that makes all its calls in KCL's order. */
final class ShardWorker {
    private static final byte ENDED = 0;
    private static final byte STOPPED = 1;
    private static final byte LOST = 2;

    /** One frame that waits for its turn. Without a frame, shardmux is gone. */
    private static final class Call {
        final long id;
        final Frame frame;
        final Instant received = Instant.now();

        Call(long id, Frame frame) {
            this.id = id;
            this.frame = frame;
        }
    }

    private final ShardRecordProcessorFactory factory;
    private final Connection connection;
    private final ShardStart start;
    private final SessionCheckpointer checkpointer;
    private final BlockingQueue<Call> calls = new LinkedBlockingQueue<>();
    private Thread thread;
    private ShardRecordProcessor processor;
    private boolean takesCalls = true;
    /** The call that the processor is in. */
    private volatile long current;
    private volatile boolean isExiting;

    ShardWorker(ShardRecordProcessorFactory factory, Connection connection, long session, ShardStart start) {
        this.factory = factory;
        this.connection = connection;
        this.start = start;
        this.checkpointer = new SessionCheckpointer(connection, session, start);
    }

    /** {@code previous} is the shard's last worker, if that may still be in a call. */
    void start(long openCall, ShardWorker previous) {
        Thread previousThread = previous == null ? null : previous.thread;
        thread = new Thread(() -> run(openCall, previousThread), "shardmux " + start.name());
        thread.start();
    }

    /** False if the processor has had its last call. */
    synchronized boolean offer(long call, Frame frame) {
        return takesCalls && calls.add(new Call(call, frame));
    }

    /** A batch that still waits is not started, since its shard may have another reader by now. */
    void abandon() {
        calls.removeIf(call -> call.frame != null && call.frame.type() == 'B');
        offer(0, null);
    }

    /** A processor that has called {@code System.exit} waits for the shutdown, which must not wait for it in turn. */
    void failIfExiting() {
        for (StackTraceElement call : thread.getStackTrace()) {
            if (!isExiting && call.getClassName().equals("java.lang.Runtime") && call.getMethodName().equals("exit")) {
                isExiting = true;
                checkpointer.close();
                connection.sendFailure(current, "a call of System.exit");
            }
        }
    }

    boolean hasEnded() {
        return !thread.isAlive();
    }

    void interrupt() {
        thread.interrupt();
    }

    void join(long nanoseconds) throws InterruptedException {
        if (!isExiting) {
            TimeUnit.NANOSECONDS.timedJoin(thread, nanoseconds);
        }
    }

    private void run(long openCall, Thread previous) {
        current = openCall;
        try {
            if (previous != null) {
                previous.join();
            }
            initialize();
            connection.sendDone(openCall, 0);
            Call call;
            while ((call = nextCall()).frame != null && call.frame.type() == 'B') {
                current = call.id;
                connection.sendDone(current, process(call));
            }
            current = call.id;
            close(call.frame == null ? LOST : call.frame.readByte());
            connection.sendDone(current, 0);
        } catch (Throwable failure) {
            // An Error counts too. Whatever it was, the batch must come again.
            checkpointer.close();
            report(failure);
            loseLease();
            connection.sendFailure(current, failure.toString());
        }
        synchronized (this) {
            takesCalls = false;
        }
        calls.forEach(late -> connection.sendFailure(late.id, "a call after the processor's end"));
    }

    /** A processor may leave its thread interrupted. That must not pass for a failure of its next batch. */
    private Call nextCall() {
        while (true) {
            try {
                return calls.take();
            } catch (InterruptedException leftOver) {
                continue;
            }
        }
    }

    private void initialize() {
        processor = start.newProcessor(factory);
        processor.initialize(InitializationInput.builder().shardId(start.shard).extendedSequenceNumber(start.checkpoint).build());
    }

    private int process(Call call) {
        Batch batch = new Batch(call.frame);
        // The processor may change its list.
        int count = batch.records.size();
        if (count > 0) {
            checkpointer.permitThrough(batch.records.get(count - 1));
        }
        processor.processRecords(ProcessRecordsInput.builder()
                .records(batch.records)
                .checkpointer(checkpointer)
                .millisBehindLatest(batch.lagMillis)
                .isAtShardEnd(batch.isShardEnd)
                .cacheEntryTime(call.received)
                .cacheExitTime(Instant.now())
                .build());
        return count;
    }

    private void close(int reason) {
        if (reason == ENDED) {
            checkpointer.permitShardEnd();
            processor.shardEnded(ShardEndedInput.builder().checkpointer(checkpointer).build());
            if (!checkpointer.hasEndedShard()) {
                throw new IllegalArgumentException("shardEnded must call checkpoint(), or the shard's children cannot start");
            }
            checkpointer.close();
            return;
        }
        if (reason == STOPPED) {
            processor.shutdownRequested(ShutdownRequestedInput.builder().checkpointer(checkpointer).build());
        }
        checkpointer.close();
        loseLease();
    }

    /** It lets the processor end its own threads. */
    private void loseLease() {
        try {
            if (processor != null) {
                processor.leaseLost(LeaseLostInput.builder().build());
            }
        } catch (Throwable failure) {
            report(failure);
        }
    }

    /** It goes to stderr, since loggers are shut down together with the JVM, and that is when processors are closed. */
    private void report(Throwable failure) {
        synchronized (System.err) {
            System.err.println("shardmux: the processor of " + start.name() + " has failed");
            failure.printStackTrace();
        }
    }
}
