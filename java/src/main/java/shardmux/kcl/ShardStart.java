package shardmux.kcl;

import software.amazon.kinesis.common.StreamIdentifier;
import software.amazon.kinesis.processor.ShardRecordProcessor;
import software.amazon.kinesis.processor.ShardRecordProcessorFactory;
import software.amazon.kinesis.retrieval.kpl.ExtendedSequenceNumber;

/** Which shard a session reads, and from where. */
final class ShardStart {
    final String shard;
    final ExtendedSequenceNumber checkpoint;
    private final String stream;
    private final String streamArn;
    private final long streamCreatedMillis;
    private final int streamCount;

    /** The call and the session have been read from {@code frame}. */
    ShardStart(Frame frame) {
        stream = frame.readText();
        shard = frame.readText();
        checkpoint = new ExtendedSequenceNumber(frame.readText(), (long) frame.readInt());
        streamArn = frame.readText();
        streamCreatedMillis = frame.readLong();
        streamCount = frame.readInt();
    }

    String name() {
        return stream + "/" + shard;
    }

    ShardRecordProcessor newProcessor(ShardRecordProcessorFactory factory) {
        try {
            ShardRecordProcessorFactory.class.getMethod("shardRecordProcessor", Class.forName(
                    "software.amazon.kinesis.common.StreamIdentifier", false, ShardStart.class.getClassLoader()));
        } catch (ReflectiveOperationException isBeforeKcl23) {
            return factory.shardRecordProcessor();
        }
        return factory.shardRecordProcessor(streamIdentifier());
    }

    /** KCL names a stream by its account and its creation time too, once an application has several. */
    private StreamIdentifier streamIdentifier() {
        String[] arn = streamArn.split(":");
        if (streamCount < 2 || arn.length < 6) {
            return StreamIdentifier.singleStreamInstance(stream);
        }
        return StreamIdentifier.multiStreamInstance(arn[4] + ":" + stream + ":" + Math.max(1, streamCreatedMillis / 1000));
    }
}
