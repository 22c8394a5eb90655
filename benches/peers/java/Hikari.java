import com.zaxxer.hikari.HikariConfig;
import com.zaxxer.hikari.HikariDataSource;
import java.net.URI;
import java.sql.Connection;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.Set;

/** HikariCP on the JDBC driver, which keeps a statement cache of its own. */
final class Hikari {
    private static final String SQL = System.getenv("BENCH_SQL").replaceAll("\\$\\d", "?");
    private static final String[] STATEMENTS = SQL.split(";");
    private static final String NAME = System.getenv("BENCH_NAME");
    private static final int SIZE = Main.readIntVariable("BENCH_SIZE");
    private static final int FETCH_SIZE = 1000;
    // Without autocommit, the driver sends BEGIN with the first statement, and can stream.
    private static final boolean AUTOCOMMIT =
            !Set.of("transaction", "select-update", "insert", "stream").contains(Main.WORKLOAD);

    private final HikariDataSource pool;

    Hikari() {
        var url = URI.create(System.getenv("BENCH_URL"));
        var config = new HikariConfig();
        config.setJdbcUrl("jdbc:postgresql://%s:%d%s?%s"
                .formatted(url.getHost(), url.getPort(), url.getPath(), url.getQuery()));
        config.setUsername(url.getUserInfo());
        config.setMaximumPoolSize(Main.readIntVariable("BENCH_CONNECTIONS"));
        config.setAutoCommit(AUTOCOMMIT);
        boolean rewritten = System.getenv("BENCH_VARIANT").equals("rewritten");
        config.addDataSourceProperty("reWriteBatchedInserts", String.valueOf(rewritten));
        pool = new HikariDataSource(config);
    }

    Main.Call call() {
        return switch (Main.WORKLOAD) {
            case "checkout" -> id -> pool.getConnection().close();
            case "point", "page" -> this::read;
            case "write", "transaction" -> this::update;
            case "mixed" -> this::readOrUpdate;
            case "select-update" -> this::readThenUpdate;
            case "insert" -> id -> insert();
            case "stream" -> id -> readStream();
            default -> throw new IllegalArgumentException("unsupported BENCH_WORKLOAD: " + Main.WORKLOAD);
        };
    }

    /** The driver sends statements that are joined by semicolons in one round trip. */
    private void read(int id) throws SQLException {
        try (var connection = pool.getConnection();
                var statement = connection.prepareStatement(SQL)) {
            for (int parameter = 1; parameter <= STATEMENTS.length; parameter++) {
                statement.setInt(parameter, id);
            }
            statement.execute();
            for (int read = 0; read < STATEMENTS.length; read++) {
                checkNext(statement.getResultSet(), id);
                statement.getMoreResults();
            }
        }
    }

    private void update(int id) throws SQLException {
        try (var connection = pool.getConnection()) {
            updateCounter(connection, SQL, id);
            if (!AUTOCOMMIT) {
                connection.commit();
            }
        }
    }

    /** The first statement is the UPDATE, and the others are the reads. */
    private void readOrUpdate(int id) throws SQLException {
        try (var connection = pool.getConnection()) {
            if (Main.isWrite(id)) {
                // The pool restores autocommit, without a round trip.
                connection.setAutoCommit(false);
                updateCounter(connection, STATEMENTS[0], id);
                connection.commit();
            } else {
                int index = (id - id / Main.WRITE_INTERVAL) % (STATEMENTS.length - 1);
                readItem(connection, STATEMENTS[1 + index], id);
            }
        }
    }

    private void readThenUpdate(int id) throws SQLException {
        try (var connection = pool.getConnection()) {
            readItem(connection, STATEMENTS[0], id);
            updateCounter(connection, STATEMENTS[1], id);
            connection.commit();
        }
    }

    private static void readItem(Connection connection, String sql, int id) throws SQLException {
        try (var statement = connection.prepareStatement(sql)) {
            statement.setInt(1, id);
            checkNext(statement.executeQuery(), id);
        }
    }

    private static void updateCounter(Connection connection, String sql, int id) throws SQLException {
        try (var statement = connection.prepareStatement(sql)) {
            statement.setInt(1, id);
            statement.executeUpdate();
        }
    }

    private void insert() throws SQLException {
        try (var connection = pool.getConnection();
                var statement = connection.prepareStatement(SQL)) {
            for (int id = 1; id <= SIZE; id++) {
                statement.setInt(1, id);
                statement.setString(2, NAME);
                statement.addBatch();
            }
            statement.executeBatch();
            connection.commit();
        }
    }

    private void readStream() throws SQLException {
        try (var connection = pool.getConnection();
                var statement = connection.prepareStatement(SQL)) {
            statement.setInt(1, SIZE);
            statement.setFetchSize(FETCH_SIZE);
            ResultSet rows = statement.executeQuery();
            for (int id = 1; id <= SIZE; id++) {
                checkNext(rows, id);
            }
            if (rows.next()) {
                throw new IllegalStateException("expected only " + SIZE + " rows");
            }
            connection.commit();
        }
    }

    private static void checkNext(ResultSet rows, int id) throws SQLException {
        if (!rows.next() || rows.getInt(1) != id || !NAME.equals(rows.getString(2))) {
            throw new IllegalStateException("item " + id + " is missing or wrong");
        }
    }
}
