import java.io.BufferedInputStream;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.Locale;
import org.graalvm.polyglot.Context;
import org.graalvm.polyglot.HostAccess;
import org.graalvm.polyglot.SandboxPolicy;
import org.graalvm.polyglot.Value;

/**
 * Runs fumehood's plain Python runner under a sandbox policy of GraalVM's, or says why it cannot.
 * Standard input is the two-way channel to fumehood. Only strings pass into the context and out.
 */
final class Launcher {
    private static final OutputStream REPLIES = new FileOutputStream(FileDescriptor.in);

    /** Takes the runner's modules, and gives the function that answers one message. */
    private static final String BOOT = """
        def boot(sources):
            import sys
            parts = str(sources).split("\\0")
            sys.modules["_fumehood"] = type(sys)("_fumehood")
            for name, source in zip(parts[::2], parts[1::2]):
                name = "_fumehood." + name
                module = sys.modules[name] = type(sys)(name)
                module.__package__ = "_fumehood"
                exec(compile(source, "<" + name + ">", "exec"), vars(module))
            return module.answerer()
        boot
        """;

    public static void main(String[] arguments) throws IOException {
        InputStream channel = new BufferedInputStream(new FileInputStream(FileDescriptor.in));
        int length = ByteBuffer.wrap(channel.readNBytes(4)).order(ByteOrder.LITTLE_ENDIAN).getInt();
        String sources = new String(channel.readNBytes(length), StandardCharsets.UTF_8);
        SandboxPolicy policy = SandboxPolicy.valueOf(System.getProperty("fumehood.policy").toUpperCase(Locale.ROOT));
        Value answer;
        try {
            answer = open(policy).eval("python", BOOT).execute(sources);
        } catch (RuntimeException refusal) {
            String cause = "this runtime cannot give Python the " + policy + " policy: " + refusal.getMessage();
            reply("{\"type\":\"ready\",\"problem\":\"" + cause.replaceAll("[\\\\\"\\p{Cntrl}]+", " ") + "\"}\n");
            return;
        }
        BufferedReader messages = new BufferedReader(new InputStreamReader(channel, StandardCharsets.UTF_8));
        for (String message; (message = messages.readLine()) != null; ) {
            reply(answer.execute(message).asString());
        }
    }

    /** GraalVM checks the whole of a policy here, and throws if any part is missing. Nothing falls back. */
    private static Context open(SandboxPolicy policy) {
        Context.Builder builder = Context.newBuilder("python")
            .sandbox(policy)
            .in(InputStream.nullInputStream())
            .out(new FileOutputStream(FileDescriptor.out))
            .err(new FileOutputStream(FileDescriptor.err))
            .option("engine.WarnInterpreterOnly", "false");
        if (policy == SandboxPolicy.TRUSTED) {
            return builder.allowAllAccess(true).build();
        }
        long memory = Long.getLong("fumehood.memory");
        // fumehood holds each cell's deadline and caps its output. These bound the whole life of the context.
        return builder.allowHostAccess(HostAccess.UNTRUSTED)
            .option("engine.MaxIsolateMemory", memory / 2 + "MB")
            .option("sandbox.MaxHeapMemory", memory / 4 + "MB")
            .option("sandbox.MaxCPUTime", "1h")
            .option("sandbox.MaxThreads", "1")
            .option("sandbox.MaxASTDepth", "1000")
            .option("sandbox.MaxStackFrames", "2000")
            .option("sandbox.MaxOutputStreamSize", "1GB")
            .option("sandbox.MaxErrorStreamSize", "1GB")
            .build();
    }

    private static void reply(String frames) throws IOException {
        REPLIES.write(frames.getBytes(StandardCharsets.UTF_8));
    }
}
