import java.io.ByteArrayInputStream;
import java.io.FileInputStream;
import java.io.InputStream;
import java.io.SequenceInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.util.ArrayList;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.LockSupport;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

/**
 * Usage: JdkClient PORT CLIENTS CA_FILE. Stock clients of the JDK, each with one HTTP/2 connection to
 * tests/grpc/server.py on which a call is always open. It reports as the testkit's `Clients` expects, and finishes its
 * calls when its input ends.
 */
public class JdkClient {
    static final AtomicInteger succeeded = new AtomicInteger();
    static volatile boolean stopping;

    final int number;
    final URI uri;
    final HttpClient client;
    final Set<String> connections = ConcurrentHashMap.newKeySet();

    JdkClient(int number, String port, SSLContext trust) {
        this.number = number;
        uri = URI.create("https://127.0.0.1:" + port + "/test.Where/Stream");
        client = HttpClient.newBuilder().sslContext(trust).build();
    }

    /** An empty gRPC message, after which the body stays open for a while. */
    static InputStream body(long millis) {
        var lateEnd = new InputStream() {
            public int read() {
                LockSupport.parkNanos(millis * 1_000_000);
                return -1;
            }
        };
        return new SequenceInputStream(new ByteArrayInputStream(new byte[5]), lateEnd);
    }

    void call(long millis) {
        var request = HttpRequest.newBuilder(uri).headers("content-type", "application/grpc", "te", "trailers")
                .POST(HttpRequest.BodyPublishers.ofInputStream(() -> body(millis))).build();
        try {
            var connection = client.send(request, HttpResponse.BodyHandlers.ofString()).body().substring(7);
            succeeded.incrementAndGet();
            if (connections.add(connection)) {
                System.out.println("connected " + number + " " + connection.split(" ")[0]);
            }
        } catch (Exception error) {
            System.out.println("failed " + number + " " + error.toString().replace('\n', ' '));
            LockSupport.parkNanos(500_000_000);
        }
    }

    Thread repeat(long millis) {
        var thread = new Thread(() -> {
            while (!stopping) {
                call(millis);
            }
        });
        thread.start();
        return thread;
    }

    static SSLContext trusting(String file) throws Exception {
        var store = KeyStore.getInstance(KeyStore.getDefaultType());
        store.load(null);
        store.setCertificateEntry("ca", CertificateFactory.getInstance("X.509").generateCertificate(new FileInputStream(file)));
        var trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
        trust.init(store);
        var context = SSLContext.getInstance("TLS");
        context.init(null, trust.getTrustManagers(), null);
        return context;
    }

    public static void main(String[] args) throws Exception {
        var trust = trusting(args[2]);
        var threads = new ArrayList<Thread>();
        for (int number = 0; number < Integer.parseInt(args[1]); number++) {
            var client = new JdkClient(number, args[0], trust);
            // Calls that begin before there is a connection would each open one.
            client.call(0);
            threads.add(client.repeat(500));
            threads.add(client.repeat(700));
        }
        System.in.readAllBytes();
        stopping = true;
        for (var thread : threads) {
            thread.join();
        }
        System.out.println("succeeded " + succeeded);
    }
}
