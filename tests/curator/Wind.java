import java.io.File;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/**
 * Usage: Wind DATA_DIR PATH N. In a stopped ZooKeeper's data, winds the counter of PATH forward, so
 * that its next sequential child is number N.
 */
public class Wind {
    public static void main(String[] args) throws Exception {
        var files = new FileTxnSnapLog(new File(args[0]), new File(args[0]));
        var tree = new DataTree();
        var sessions = new ConcurrentHashMap<Long, Integer>();
        files.restore(tree, sessions, (header, transaction, digest) -> {});
        tree.setCversionPzxid(args[1], Integer.parseInt(args[2]), tree.lastProcessedZxid);
        files.save(tree, sessions, true);
    }
}
