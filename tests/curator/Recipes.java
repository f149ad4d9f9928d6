import java.io.BufferedReader;
import java.io.InputStreamReader;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.locks.*;
import org.apache.curator.retry.RetryOneTime;

/**
 * Usage: Recipes CONNECT_STRING. For each input line "RECIPE PATH" it acquires with stock Curator
 * and prints "held PATH". At the next line it releases.
 */
public class Recipes {
    public static void main(String[] args) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        try (var client = CuratorFrameworkFactory.newClient(args[0], new RetryOneTime(100))) {
            client.start();
            for (String line; (line = input.readLine()) != null; ) {
                var words = line.split(" ");
                try (var hold = acquire(client, words[0], words[1])) {
                    System.out.println("held " + words[1]);
                    input.readLine();
                }
            }
        }
    }

    static AutoCloseable acquire(CuratorFramework client, String recipe, String path) throws Exception {
        switch (recipe) {
            case "mutex": return new Locker(new InterProcessMutex(client, path));
            case "read": return new Locker(new InterProcessReadWriteLock(client, path).readLock());
            case "write": return new Locker(new InterProcessReadWriteLock(client, path).writeLock());
            case "semaphore": return new InterProcessSemaphoreV2(client, path, 1).acquire();
            default:
                var latch = new LeaderLatch(client, path, "peer");
                latch.start();
                latch.await();
                return latch;
        }
    }
}
