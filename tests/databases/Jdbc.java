import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicLong;

/** PostgreSQL's JDBC driver, with the arguments and the output of clients.py. */
public class Jdbc {
    static final AtomicLong done = new AtomicLong();
    static final List<String> errors = new CopyOnWriteArrayList<>();
    static volatile boolean stops;

    public static void main(String[] arguments) throws Exception {
        List<Thread> threads = new ArrayList<>();
        for (int index = 0; index < Integer.parseInt(arguments[2]); index++) {
            String name = "jdbc-" + index;
            String url = "jdbc:postgresql://127.0.0.1:" + arguments[1] + "/postgres?user=postgres&prepareThreshold=1";
            Connection connection = DriverManager.getConnection(url);
            connection.createStatement().execute("set app.tenant = '" + name + "'");
            connection.setAutoCommit(false);
            PreparedStatement statement = connection.prepareStatement("select current_setting('app.tenant'), ?::int");
            request(statement, name, 0);
            threads.add(new Thread(() -> work(statement, name)));
        }
        threads.forEach(Thread::start);
        System.out.println("connected");
        System.in.readAllBytes();
        stops = true;
        for (Thread thread : threads) {
            thread.join();
        }
        System.out.println("{\"done\": " + done + ", \"errors\": " + errors + "}");
    }

    static void work(PreparedStatement statement, String name) {
        try {
            for (int number = 1; !stops; number++) {
                request(statement, name, number);
                Thread.sleep(20);
            }
        } catch (SQLException | InterruptedException error) {
            errors.add("\"" + error.toString().replaceAll("[^\\w .:]", " ") + "\"");
        }
    }

    static void request(PreparedStatement statement, String name, int number) throws SQLException {
        statement.setInt(1, number);
        try (ResultSet row = statement.executeQuery()) {
            if (!row.next() || !row.getString(1).equals(name) || row.getInt(2) != number) {
                throw new SQLException("a wrong answer");
            }
        }
        statement.getConnection().commit();
        done.incrementAndGet();
    }
}
