import io.grpc.CallOptions;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.MethodDescriptor;
import io.grpc.MethodDescriptor.MethodType;
import io.grpc.stub.ClientCalls;
import io.grpc.stub.StreamObserver;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;

/**
 * Usage: Client PORT CHANNELS. Stock grpc-java channels, each of which makes two unary calls a second and always has
 * a streaming call open. It reports as the testkit's `Clients` expects, and finishes its calls when its input ends.
 */
public class Client {
    static final long PAUSE_MS = 500;
    static final AtomicInteger succeeded = new AtomicInteger();
    static volatile boolean stopping;

    final int client;
    final ManagedChannel channel;
    final Set<String> connections = new HashSet<>();

    Client(int client, int port) {
        this.client = client;
        channel = ManagedChannelBuilder.forAddress("127.0.0.1", port).usePlaintext().build();
    }

    /** Every request is an empty StringValue, and every reply a short one. */
    static class StringValue implements MethodDescriptor.Marshaller<String> {
        public InputStream stream(String empty) {
            return new ByteArrayInputStream(new byte[0]);
        }

        public String parse(InputStream message) {
            try {
                return new String(message.readAllBytes()).substring(2);
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }
    }

    static MethodDescriptor<String, String> method(MethodType type, String name) {
        return MethodDescriptor.newBuilder(new StringValue(), new StringValue())
                .setType(type).setFullMethodName("test.Where/" + name).build();
    }

    synchronized void note(String connection) {
        if (connections.add(connection)) {
            System.out.println("connected " + client + " " + connection.split(" ")[0]);
        }
    }

    Void unary() throws Exception {
        note(ClientCalls.blockingUnaryCall(channel, method(MethodType.UNARY, "Unary"), CallOptions.DEFAULT, ""));
        Thread.sleep(PAUSE_MS);
        return null;
    }

    Void stream() throws Exception {
        var ended = new CompletableFuture<Void>();
        var call = channel.newCall(method(MethodType.BIDI_STREAMING, "Stream"), CallOptions.DEFAULT);
        var requests = ClientCalls.asyncBidiStreamingCall(call, new StreamObserver<String>() {
            public void onNext(String reply) {
                note(reply);
            }

            public void onError(Throwable error) {
                ended.completeExceptionally(error);
            }

            public void onCompleted() {
                ended.complete(null);
            }
        });
        for (int i = 0; i < 2; i++) {
            requests.onNext("");
            Thread.sleep(PAUSE_MS);
        }
        requests.onCompleted();
        return ended.get();
    }

    Thread repeat(Callable<Void> call) {
        var thread = new Thread(() -> {
            for (long pause = (long) (Math.random() * PAUSE_MS); !stopping; ) {
                try {
                    Thread.sleep(pause);
                    call.call();
                    succeeded.incrementAndGet();
                    pause = 0;
                } catch (Exception error) {
                    System.out.println("failed " + client + " " + error.toString().replace('\n', ' '));
                    pause = PAUSE_MS;
                }
            }
        });
        thread.start();
        return thread;
    }

    public static void main(String[] args) throws Exception {
        var threads = new ArrayList<Thread>();
        for (int i = 0; i < Integer.parseInt(args[1]); i++) {
            var client = new Client(i, Integer.parseInt(args[0]));
            threads.add(client.repeat(client::unary));
            threads.add(client.repeat(client::stream));
        }
        System.in.readAllBytes();
        stopping = true;
        for (var thread : threads) {
            thread.join();
        }
        System.out.println("succeeded " + succeeded);
    }
}
