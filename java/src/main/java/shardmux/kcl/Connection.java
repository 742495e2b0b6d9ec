package shardmux.kcl;

import java.io.DataInputStream;
import java.io.EOFException;
import java.io.File;
import java.io.IOException;
import java.io.OutputStream;
import java.net.URISyntaxException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.security.CodeSource;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;

/** The shardmux process, and the frames that we send it. docs/client-protocol.md describes them. */
final class Connection {
    static final byte CHECKPOINT_TAKEN = 0;
    static final byte CHECKPOINT_OUT_OF_RANGE = 1;
    static final byte SESSION_CLOSED = 2;

    private static final int VERSION = 1;
    private static final int LARGEST_FRAME = 256 << 20;
    private static final int LONGEST_TEXT = 2000;

    private final Process process;
    private final DataInputStream input;
    private final OutputStream output;

    /** It guards the next two fields too. It is not the lock for writing, so a full pipe never blocks the reader. */
    private final Map<Long, CompletableFuture<Byte>> checkpoints = new HashMap<>();

    private long lastRequest;
    private boolean isClosed;

    private Connection(Process process) {
        this.process = process;
        this.input = new DataInputStream(process.getInputStream());
        this.output = process.getOutputStream();
    }

    /** shardmux exits when its stdin is closed, so it does not outlive a JVM that is killed. */
    static Connection start(String program, List<String> arguments) throws IOException {
        List<String> command = new ArrayList<>(Arrays.asList(findBinary(), "run", "--sink=client:checkpoints:" + program));
        command.addAll(arguments);
        Process process;
        try {
            process = new ProcessBuilder(command).redirectError(ProcessBuilder.Redirect.INHERIT).start();
        } catch (IOException cause) {
            throw new IOException("cannot start shardmux; put the binary beside shardmux-kcl.jar, or on PATH", cause);
        }
        Connection connection = new Connection(process);
        connection.send(frame('H', 4).putInt(VERSION));
        return connection;
    }

    private static String findBinary() {
        CodeSource source = Connection.class.getProtectionDomain().getCodeSource();
        try {
            File jar = source == null || source.getLocation() == null ? null : new File(source.getLocation().toURI());
            File beside = jar != null && jar.isFile() ? new File(jar.getParentFile(), "shardmux") : null;
            return beside != null && beside.isFile() && beside.canExecute() ? beside.getPath() : "shardmux";
        } catch (URISyntaxException | IllegalArgumentException isInAnotherJar) {
            return "shardmux";
        }
    }

    /** Null once shardmux has ended. */
    Frame read() throws IOException {
        try {
            int length = Integer.reverseBytes(input.readInt());
            if (length < 1 || length > LARGEST_FRAME) {
                throw new IOException("the binary does not speak the client protocol; is it of the same release?");
            }
            byte[] bytes = new byte[length];
            input.readFully(bytes);
            return new Frame(bytes);
        } catch (EOFException end) {
            return null;
        }
    }

    void sendStop() {
        send(frame('S', 0));
    }

    /** Call 0 wants no answer. */
    void sendDone(long call, int handled) {
        if (call != 0) {
            send(frame('D', 12).putLong(call).putInt(handled));
        }
    }

    void sendFailure(long call, String message) {
        byte[] text = utf8(message);
        if (call != 0) {
            send(frame('F', 17 + text.length).putLong(call).putInt(0).put((byte) 0).putInt(text.length).put(text));
        }
    }

    /** Waits for shardmux's result. */
    byte checkpoint(long session, String sequence, int subsequence) {
        CompletableFuture<Byte> result = new CompletableFuture<>();
        long request;
        synchronized (checkpoints) {
            if (isClosed) {
                return SESSION_CLOSED;
            }
            request = ++lastRequest;
            checkpoints.put(request, result);
        }
        byte[] text = utf8(sequence);
        send(frame('K', 24 + text.length).putLong(request).putLong(session).putInt(text.length).put(text).putInt(subsequence));
        return result.join();
    }

    void completeCheckpoint(long request, byte result) {
        synchronized (checkpoints) {
            CompletableFuture<Byte> waiting = checkpoints.remove(request);
            if (waiting != null) {
                waiting.complete(result);
            }
        }
    }

    void close() {
        synchronized (checkpoints) {
            isClosed = true;
            checkpoints.values().forEach(waiting -> waiting.complete(SESSION_CLOSED));
        }
        try {
            output.close();
        } catch (IOException hasExited) {
            // Its exit code says why.
        }
    }

    int waitForExit() throws InterruptedException {
        return process.waitFor();
    }

    private static byte[] utf8(String text) {
        byte[] bytes = text.getBytes(StandardCharsets.UTF_8);
        return Arrays.copyOf(bytes, Math.min(bytes.length, LONGEST_TEXT));
    }

    private static ByteBuffer frame(char type, int bodyLength) {
        return ByteBuffer.allocate(5 + bodyLength).order(ByteOrder.LITTLE_ENDIAN).putInt(1 + bodyLength).put((byte) type);
    }

    private void send(ByteBuffer frame) {
        synchronized (output) {
            try {
                output.write(frame.array());
                output.flush();
            } catch (IOException hasExited) {
                // The reader meets the end of its pipe, and reports that.
            }
        }
    }
}
