package shardmux.kcl;

import java.nio.charset.StandardCharsets;
import java.util.Arrays;

/** One frame from shardmux. Its fields are read in their order, or by their place. Numbers are little-endian. */
final class Frame {
    private final byte[] bytes;
    private int next = 1;

    Frame(byte[] bytes) {
        this.bytes = bytes;
    }

    char type() {
        return (char) bytes[0];
    }

    /** Passes over so many bytes, and gives where they begin. */
    int skip(int count) {
        next += count;
        return next - count;
    }

    byte readByte() {
        return byteAt(skip(1));
    }

    int readInt() {
        return intAt(skip(4));
    }

    long readLong() {
        return longAt(skip(8));
    }

    String readText() {
        int length = readInt();
        int start = skip(length);
        return textBetween(start, start + length);
    }

    byte byteAt(int at) {
        return bytes[at];
    }

    int intAt(int at) {
        return bytes[at] & 0xff | (bytes[at + 1] & 0xff) << 8 | (bytes[at + 2] & 0xff) << 16 | bytes[at + 3] << 24;
    }

    long longAt(int at) {
        return intAt(at) & 0xffffffffL | (long) intAt(at + 4) << 32;
    }

    String textBetween(int start, int end) {
        return new String(bytes, start, end - start, StandardCharsets.UTF_8);
    }

    byte[] copyBetween(int start, int end) {
        return Arrays.copyOfRange(bytes, start, end);
    }
}
