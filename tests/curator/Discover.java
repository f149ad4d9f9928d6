import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.retry.RetryOneTime;
import org.apache.curator.x.discovery.ServiceDiscoveryBuilder;
import org.apache.curator.x.discovery.ServiceInstance;

/**
 * Usage: Discover CONNECT_STRING SERVICE PORT. Prints the URI of each instance as stock Curator sees it,
 * then registers an instance of its own and stays until its input ends.
 */
public class Discover {
    public static void main(String[] args) throws Exception {
        try (var client = CuratorFrameworkFactory.newClient(args[0], new RetryOneTime(100));
                var discovery = ServiceDiscoveryBuilder.builder(String.class)
                        .client(client).basePath("/services").build()) {
            client.start();
            discovery.start();
            for (var instance : discovery.queryForInstances(args[1])) {
                System.out.println(instance.buildUriSpec() + " enabled=" + instance.isEnabled());
            }
            discovery.registerService(ServiceInstance.<String>builder()
                    .name(args[1]).address("127.0.0.9").port(Integer.parseInt(args[2])).payload("from Java").build());
            System.out.println("registered");
            System.in.read();
        }
    }
}
