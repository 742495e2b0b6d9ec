package shardmux.kcl;

import software.amazon.awssdk.services.kinesis.model.Record;
import software.amazon.kinesis.exceptions.ShutdownException;
import software.amazon.kinesis.processor.Checkpointer;
import software.amazon.kinesis.processor.PreparedCheckpointer;
import software.amazon.kinesis.processor.RecordProcessorCheckpointer;
import software.amazon.kinesis.retrieval.KinesisClientRecord;
import software.amazon.kinesis.retrieval.kpl.ExtendedSequenceNumber;

/** The checkpointer of one processor. Any thread may call it, and it accepts and throws what KCL's does. */
final class SessionCheckpointer implements RecordProcessorCheckpointer {
    private final Connection connection;
    private final long session;
    private final String shard;
    private ExtendedSequenceNumber lastCheckpoint;
    /** The last record that the processor was given. shardmux may have sent later ones, which it must not settle. */
    private ExtendedSequenceNumber lastGiven;

    private boolean isAtShardEnd;
    private boolean hasEndedShard;
    private volatile boolean isClosed;

    SessionCheckpointer(Connection connection, long session, ShardStart start) {
        this.connection = connection;
        this.session = session;
        this.shard = start.name();
        this.lastCheckpoint = start.checkpoint;
        this.lastGiven = start.checkpoint;
    }

    synchronized void permitThrough(KinesisClientRecord record) {
        lastGiven = new ExtendedSequenceNumber(record.sequenceNumber(), record.subSequenceNumber());
    }

    synchronized void permitShardEnd() {
        isAtShardEnd = true;
    }

    synchronized boolean hasEndedShard() {
        return hasEndedShard;
    }

    void close() {
        isClosed = true;
    }

    @Override
    public synchronized void checkpoint() throws ShutdownException {
        advanceTo(lastGiven);
    }

    @Override
    public void checkpoint(Record record) throws ShutdownException {
        if (record == null) {
            throw new IllegalArgumentException("cannot checkpoint at a null record");
        }
        checkpoint(record.sequenceNumber(), 0);
    }

    @Override
    public void checkpoint(String sequenceNumber) throws ShutdownException {
        checkpoint(sequenceNumber, 0);
    }

    @Override
    public synchronized void checkpoint(String sequenceNumber, long subSequenceNumber) throws ShutdownException {
        ExtendedSequenceNumber asked = new ExtendedSequenceNumber(sequenceNumber, subSequenceNumber);
        if (isAtShardEnd && asked.equals(ExtendedSequenceNumber.SHARD_END)) {
            advanceTo(lastGiven);
            return;
        }
        boolean isWellFormed = sequenceNumber != null
                && sequenceNumber.matches("0|[1-9][0-9]{0,128}")
                && subSequenceNumber >= 0
                && subSequenceNumber <= Integer.MAX_VALUE;
        if (!asked.equals(lastCheckpoint) && (!isWellFormed || asked.compareTo(lastGiven) > 0)) {
            throw outOfRange(asked);
        }
        advanceTo(asked);
    }

    private void advanceTo(ExtendedSequenceNumber position) throws ShutdownException {
        if (!position.equals(lastCheckpoint)) {
            byte result = isClosed
                    ? Connection.SESSION_CLOSED
                    : connection.checkpoint(session, position.sequenceNumber(), (int) position.subSequenceNumber());
            if (result == Connection.CHECKPOINT_OUT_OF_RANGE) {
                throw outOfRange(position);
            }
            if (result != Connection.CHECKPOINT_TAKEN) {
                throw new ShutdownException("cannot checkpoint " + shard + ", since this processor no longer has it");
            }
            lastCheckpoint = position;
        }
        hasEndedShard = isAtShardEnd && position.equals(lastGiven);
    }

    private IllegalArgumentException outOfRange(ExtendedSequenceNumber asked) {
        return new IllegalArgumentException("cannot checkpoint " + shard + " at " + asked + ": it must be from the last checkpoint "
                + lastCheckpoint + " to the last record given " + lastGiven);
    }

    private static UnsupportedOperationException noPreparedCheckpoints() {
        return new UnsupportedOperationException("shardmux has no prepared checkpoints; call checkpoint(), and store"
                + " the sequence number with your results if you must recognize a repeat");
    }

    @Override
    public PreparedCheckpointer prepareCheckpoint() {
        throw noPreparedCheckpoints();
    }

    @Override
    public PreparedCheckpointer prepareCheckpoint(byte[] applicationState) {
        throw noPreparedCheckpoints();
    }

    @Override
    public PreparedCheckpointer prepareCheckpoint(Record record) {
        throw noPreparedCheckpoints();
    }

    @Override
    public PreparedCheckpointer prepareCheckpoint(Record record, byte[] applicationState) {
        throw noPreparedCheckpoints();
    }

    @Override
    public PreparedCheckpointer prepareCheckpoint(String sequenceNumber) {
        throw noPreparedCheckpoints();
    }

    @Override
    public PreparedCheckpointer prepareCheckpoint(String sequenceNumber, byte[] applicationState) {
        throw noPreparedCheckpoints();
    }

    @Override
    public PreparedCheckpointer prepareCheckpoint(String sequenceNumber, long subSequenceNumber) {
        throw noPreparedCheckpoints();
    }

    @Override
    public PreparedCheckpointer prepareCheckpoint(String sequenceNumber, long subSequenceNumber, byte[] applicationState) {
        throw noPreparedCheckpoints();
    }

    @Override
    public Checkpointer checkpointer() {
        throw new UnsupportedOperationException("shardmux has no lease table, and so no Checkpointer; call checkpoint()");
    }
}
