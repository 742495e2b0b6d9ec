package shardmux.kcl;

import java.nio.ByteBuffer;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import software.amazon.kinesis.retrieval.KinesisClientRecord;

/** A batch frame as KCL's records. */
final class Batch {
    private static final int HAS_KEY = 1;
    private static final int IS_PART = 2;

    final long lagMillis;
    final boolean isShardEnd;
    final List<KinesisClientRecord> records;

    /** The call and the session have been read from {@code frame}. */
    Batch(Frame frame) {
        lagMillis = frame.readLong();
        isShardEnd = frame.readByte() != 0;
        int count = frame.readInt();
        // The stream, the shard and the event times are of no use to a KCL processor.
        frame.readText();
        frame.readText();
        frame.skip(8 * count);
        int arrivals = frame.skip(8 * count);
        int subsequences = frame.skip(4 * count);
        int allFlags = frame.skip(count);
        Strings sequences = new Strings(frame, count);
        Strings keys = new Strings(frame, count);
        Strings data = new Strings(frame, count);

        records = new ArrayList<>(count);
        for (int index = 0; index < count; index++) {
            int flags = frame.byteAt(allFlags + index);
            // As in KCL, each record has a buffer of its own, and only the part of an aggregate shows its array.
            ByteBuffer payload = ByteBuffer.wrap(frame.copyBetween(data.start(index), data.start(index + 1)));
            records.add(KinesisClientRecord.builder()
                    .sequenceNumber(sequences.text(index))
                    .subSequenceNumber(frame.intAt(subsequences + 4 * index))
                    .partitionKey((flags & HAS_KEY) == 0 ? null : keys.text(index))
                    .approximateArrivalTimestamp(Instant.ofEpochMilli(frame.longAt(arrivals + 8 * index)))
                    .aggregated((flags & IS_PART) != 0)
                    .data((flags & IS_PART) == 0 ? payload.asReadOnlyBuffer() : payload)
                    .build());
        }
    }

    /** A column of strings: where each ends, and then all of them. */
    private static final class Strings {
        private final Frame frame;
        private final int ends;
        private final int first;

        Strings(Frame frame, int count) {
            this.frame = frame;
            ends = frame.skip(4 * count);
            first = ends + 4 * count;
            frame.skip(start(count) - first);
        }

        int start(int index) {
            return first + (index == 0 ? 0 : frame.intAt(ends + 4 * (index - 1)));
        }

        String text(int index) {
            return frame.textBetween(start(index), start(index + 1));
        }
    }
}
