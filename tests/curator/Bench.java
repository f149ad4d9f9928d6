import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryOneTime;

/**
 * Usage: Bench CONNECT_STRING SESSIONS. Answers each input line with one figure: "hand-offs MILLIS"
 * with their rate, and "take-over MILLIS" with the milliseconds of one, after that much rest.
 */
public class Bench {
    static final List<CuratorFramework> clients = new ArrayList<>();

    public static void main(String[] args) throws Exception {
        var nodes = args[0].split(",");
        while (clients.size() < Integer.parseInt(args[1])) {
            var client = CuratorFrameworkFactory.newClient(nodes[clients.size() % nodes.length], new RetryOneTime(100));
            client.start();
            clients.add(client);
        }
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            long millis = Long.parseLong(line.split(" ")[1]);
            System.out.println(line.startsWith("hand-offs") ? handOffs(millis) : takeOver(millis));
        }
    }

    static double handOffs(long millis) throws Exception {
        long began = System.nanoTime();
        var contenders = new ArrayList<Callable<Integer>>();
        for (var client : clients) {
            var mutex = new InterProcessMutex(client, "/bench/curator-mutex");
            contenders.add(() -> {
                int count = 0;
                for (; System.nanoTime() - began < millis * 1_000_000; count++) {
                    mutex.acquire();
                    mutex.release();
                }
                return count;
            });
        }
        var threads = Executors.newCachedThreadPool();
        int total = 0;
        for (var count : threads.invokeAll(contenders)) {
            total += count.get();
        }
        threads.shutdown();
        return total * 1e9 / (System.nanoTime() - began);
    }

    static double takeOver(long rest) throws Exception {
        var leader = new LeaderLatch(clients.get(0), "/bench/curator-latch");
        leader.start();
        leader.await();
        try (var heir = new LeaderLatch(clients.get(1), "/bench/curator-latch")) {
            heir.start();
            Thread.sleep(rest);
            long began = System.nanoTime();
            leader.close();
            heir.await();
            return (System.nanoTime() - began) / 1e6;
        }
    }
}
