package shardmux.kcl;

/** shardmux could not be started, or has failed. Its own message is on the JVM's stderr. */
public final class ShardmuxException extends RuntimeException {
    private static final long serialVersionUID = 1;

    /** What the process has exited with. */
    private final int exitCode;

    ShardmuxException(String message, int exitCode, Throwable cause) {
        super(message, cause);
        this.exitCode = exitCode;
    }

    /**
     * Tells the kind of failure.
     *
     * @return 2 for wrong settings, 3 if another process has taken over, 4 if records were lost, and otherwise 1
     */
    public int exitCode() {
        return exitCode;
    }
}
