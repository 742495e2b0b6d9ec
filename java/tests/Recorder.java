import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import software.amazon.awssdk.services.kinesis.model.Record;
import software.amazon.kinesis.common.StreamIdentifier;
import software.amazon.kinesis.lifecycle.events.InitializationInput;
import software.amazon.kinesis.lifecycle.events.LeaseLostInput;
import software.amazon.kinesis.lifecycle.events.ProcessRecordsInput;
import software.amazon.kinesis.lifecycle.events.ShardEndedInput;
import software.amazon.kinesis.lifecycle.events.ShutdownRequestedInput;
import software.amazon.kinesis.processor.RecordProcessorCheckpointer;
import software.amazon.kinesis.processor.ShardRecordProcessor;
import software.amazon.kinesis.processor.ShardRecordProcessorFactory;
import software.amazon.kinesis.retrieval.KinesisClientRecord;

/**
 * Prints a line for each call that a processor gets, and does what a record's text tells it to. It knows only KCL.
 *
 * <p>Its arguments are "kcl", or "shardmux" and those of its scheduler. The end of stdin starts a graceful shutdown.
 */
public final class Recorder implements ShardRecordProcessorFactory {
    private interface Attempt {
        void run() throws Exception;
    }

    public static void main(String[] arguments) throws Exception {
        if (arguments[0].equals("kcl")) {
            software.amazon.kinesis.coordinator.Scheduler scheduler = KclRunner.scheduler("billing", new Recorder());
            new Thread(scheduler).start();
            System.in.read();
            scheduler.startGracefulShutdown().get();
            System.exit(0);
        }
        shardmux.kcl.Scheduler scheduler = new shardmux.kcl.Scheduler(new Recorder(), Arrays.copyOfRange(arguments, 1, arguments.length));
        new Thread(scheduler).start();
        System.in.read();
        scheduler.startGracefulShutdown().get();
    }

    @Override
    public ShardRecordProcessor shardRecordProcessor() {
        throw new IllegalStateException("the form with a stream must be used");
    }

    @Override
    public ShardRecordProcessor shardRecordProcessor(StreamIdentifier stream) {
        return new Processor(stream);
    }

    private static String outcome(Attempt attempt) {
        try {
            attempt.run();
            return "ok";
        } catch (Exception refusal) {
            return refusal.getClass().getSimpleName();
        }
    }

    private static final class Processor implements ShardRecordProcessor {
        private final StreamIdentifier stream;
        private String shard;
        private RecordProcessorCheckpointer checkpointer;

        Processor(StreamIdentifier stream) {
            this.stream = stream;
        }

        private void say(String line) {
            System.out.println(stream.streamName() + "/" + shard + " " + line);
        }

        @Override
        public void initialize(InitializationInput input) {
            shard = input.shardId();
            say("initialize " + input.extendedSequenceNumber().sequenceNumber() + "." + input.extendedSequenceNumber().subSequenceNumber()
                    + " pending=" + input.pendingCheckpointSequenceNumber() + " account=" + stream.accountIdOptional().orElse(null));
        }

        @Override
        public void processRecords(ProcessRecordsInput input) {
            checkpointer = input.checkpointer();
            if (input.records().isEmpty()) {
                say("empty");
            }
            for (KinesisClientRecord record : input.records()) {
                boolean hasArray = record.data().hasArray();
                String text = StandardCharsets.UTF_8.decode(record.data()).toString();
                say("record " + text + " " + record.sequenceNumber() + "." + record.subSequenceNumber() + " key=" + record.partitionKey()
                        + " arrival=" + record.approximateArrivalTimestamp() + " aggregated=" + record.aggregated() + " array=" + hasArray);
                obey(text, record.sequenceNumber(), record.subSequenceNumber());
            }
        }

        private void obey(String text, String sequence, long subsequence) {
            if (text.equals("checkpoint")) {
                Attempt here = () -> checkpointer.checkpoint(sequence, subsequence);
                say("checkpoint " + CompletableFuture.supplyAsync(() -> outcome(here)).join());
            } else if (text.equals("edges")) {
                say("edges " + String.join(" ",
                        outcome(() -> checkpointer.checkpoint(Record.builder().sequenceNumber(sequence).build())),
                        outcome(() -> checkpointer.checkpoint(sequence)),
                        outcome(() -> checkpointer.checkpoint("1")),
                        outcome(() -> checkpointer.checkpoint(sequence + "0")),
                        outcome(() -> checkpointer.checkpoint(sequence, -1)),
                        outcome(() -> checkpointer.checkpoint("soon")),
                        outcome(() -> checkpointer.checkpoint("SHARD_END")),
                        outcome(() -> checkpointer.checkpoint((Record) null))));
            } else if (text.equals("prepare")) {
                say("prepare " + outcome(() -> checkpointer.prepareCheckpoint()));
            } else if (text.equals("throw")) {
                throw new AssertionError("out of stock");
            } else if (text.equals("exit")) {
                System.exit(7);
            } else if (text.equals("block")) {
                outcome(() -> new CountDownLatch(1).await());
            }
        }

        @Override
        public void shardEnded(ShardEndedInput input) {
            say("shardEnded " + (Boolean.getBoolean("forgetful") ? "forgotten" : outcome(() -> input.checkpointer().checkpoint())));
        }

        @Override
        public void shutdownRequested(ShutdownRequestedInput input) {
            say("shutdownRequested " + outcome(() -> input.checkpointer().checkpoint()));
        }

        @Override
        public void leaseLost(LeaseLostInput input) {
            say("leaseLost" + (Boolean.getBoolean("late") && checkpointer != null ? " " + outcome(() -> checkpointer.checkpoint()) : ""));
        }
    }
}
