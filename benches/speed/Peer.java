import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.commons.beanutils.BeanUtilsBean;
import org.apache.commons.beanutils.ConvertUtilsBean;
import software.amazon.kinesis.exceptions.InvalidStateException;
import software.amazon.kinesis.exceptions.ShutdownException;
import software.amazon.kinesis.lifecycle.events.InitializationInput;
import software.amazon.kinesis.lifecycle.events.LeaseLostInput;
import software.amazon.kinesis.lifecycle.events.ProcessRecordsInput;
import software.amazon.kinesis.lifecycle.events.ShardEndedInput;
import software.amazon.kinesis.lifecycle.events.ShutdownRequestedInput;
import software.amazon.kinesis.multilang.MultiLangRecordProcessorFactory;
import software.amazon.kinesis.multilang.config.MultiLangDaemonConfiguration;
import software.amazon.kinesis.processor.ShardRecordProcessor;
import software.amazon.kinesis.processor.ShardRecordProcessorFactory;
import software.amazon.kinesis.retrieval.KinesisClientRecord;

/**
 * A processor that only touches each record, under KCL or under shardmux. It prints the marks that peers.rs explains.
 *
 * <p>Its arguments are the shards, the records, and "kcl", "kclpy COMMAND", or "shardmux" with those of its scheduler.
 */
public final class Peer implements ShardRecordProcessor {
    /** As in AWS's samples. */
    private static final long CHECKPOINT_NANOSECONDS = 60_000_000_000L;

    private static final CountDownLatch GO = new CountDownLatch(1);
    private static final AtomicInteger INITIALIZED = new AtomicInteger();
    private static final AtomicLong SEEN = new AtomicLong();
    private static int shards;
    private static long records;

    /** With kclpy, the daemon's own processor, which passes each call on to a Python child. */
    private final ShardRecordProcessor child;

    private long checkpointedAt = System.nanoTime();
    private long touched;

    private Peer(ShardRecordProcessor child) {
        this.child = child;
    }

    public static void main(String[] arguments) throws Exception {
        shards = Integer.parseInt(arguments[0]);
        records = Long.parseLong(arguments[1]);
        String engine = arguments[2];
        ShardRecordProcessorFactory children = engine.equals("kclpy") ? daemon(arguments[3]) : () -> null;
        ShardRecordProcessorFactory factory = () -> new Peer(children.shardRecordProcessor());
        Runnable scheduler = engine.equals("shardmux")
                ? new shardmux.kcl.Scheduler(factory, Arrays.copyOfRange(arguments, 3, arguments.length))
                : KclRunner.scheduler("bench" + System.nanoTime(), factory);
        new Thread(scheduler).start();
        System.in.read();
        GO.countDown();
        System.in.read();
        Runtime.getRuntime().halt(0);
    }

    private static ShardRecordProcessorFactory daemon(String command) {
        ConvertUtilsBean converters = new ConvertUtilsBean();
        MultiLangDaemonConfiguration configuration = new MultiLangDaemonConfiguration(new BeanUtilsBean(converters), converters);
        return new MultiLangRecordProcessorFactory(command, Executors.newCachedThreadPool(), configuration);
    }

    @Override
    public void initialize(InitializationInput input) {
        if (child != null) {
            child.initialize(input);
        }
        int count = INITIALIZED.incrementAndGet();
        if (count == 1) {
            System.out.println("started");
        }
        if (count == shards) {
            System.out.println("ready");
        }
        try {
            GO.await();
        } catch (InterruptedException interrupt) {
            throw new IllegalStateException(interrupt);
        }
    }

    @Override
    public void processRecords(ProcessRecordsInput input) {
        if (child != null) {
            child.processRecords(input);
        } else {
            touch(input);
        }
        long after = SEEN.addAndGet(input.records().size());
        long before = after - input.records().size();
        for (long mark : new long[] {1, records / 2, records}) {
            if (before < mark && mark <= after) {
                System.out.println(after);
            }
        }
    }

    private void touch(ProcessRecordsInput input) {
        for (KinesisClientRecord record : input.records()) {
            ByteBuffer data = record.data();
            touched += data.get(data.limit() - 1);
        }
        if (System.nanoTime() - checkpointedAt > CHECKPOINT_NANOSECONDS && touched != 0) {
            checkpointedAt = System.nanoTime();
            try {
                input.checkpointer().checkpoint();
            } catch (InvalidStateException | ShutdownException refusal) {
                throw new IllegalStateException(refusal);
            }
        }
    }

    @Override
    public void leaseLost(LeaseLostInput input) {}

    @Override
    public void shardEnded(ShardEndedInput input) {}

    @Override
    public void shutdownRequested(ShutdownRequestedInput input) {}
}
