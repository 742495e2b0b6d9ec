package shardmux.kcl;

import java.lang.reflect.InvocationTargetException;
import java.util.Arrays;
import software.amazon.kinesis.processor.ShardRecordProcessorFactory;

/** Runs the processors of a factory that is named on the command line. It exits with shardmux's code. */
public final class Main {
    private static final int WRONG_SETTINGS = 2;

    private Main() {}

    /**
     * Runs until the job ends or the JVM is asked to stop.
     *
     * @param arguments the factory's class, and then the arguments of {@code shardmux run}
     */
    public static void main(String[] arguments) {
        if (arguments.length == 0 || arguments[0].startsWith("-")) {
            System.err.println("usage: java shardmux.kcl.Main FACTORY_CLASS [ARGUMENTS OF shardmux run]");
            System.exit(WRONG_SETTINGS);
        }
        ShardRecordProcessorFactory factory = load(arguments[0]);
        int code;
        try {
            code = new Scheduler(factory, Arrays.copyOfRange(arguments, 1, arguments.length)).runToExit();
        } catch (ShardmuxException failure) {
            System.err.println("error: " + failure.getMessage());
            code = failure.exitCode();
        }
        // After SIGTERM this blocks, and the JVM exits with 143 once its shutdown hooks are done.
        System.exit(code);
    }

    private static ShardRecordProcessorFactory load(String name) {
        String problem;
        try {
            return Class.forName(name).asSubclass(ShardRecordProcessorFactory.class).getConstructor().newInstance();
        } catch (ClassNotFoundException missing) {
            problem = "is not on the class path";
        } catch (ClassCastException other) {
            problem = "is no ShardRecordProcessorFactory of KCL 2 or 3";
        } catch (InvocationTargetException failure) {
            failure.getCause().printStackTrace();
            problem = "has failed in its constructor";
        } catch (ReflectiveOperationException unusable) {
            problem = "needs a public constructor without arguments; or build it yourself, and use shardmux.kcl.Scheduler";
        }
        System.err.println("error: " + name + " " + problem);
        System.exit(WRONG_SETTINGS);
        throw new AssertionError("the JVM has not exited");
    }
}
