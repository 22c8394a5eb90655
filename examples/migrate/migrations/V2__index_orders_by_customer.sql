-- no transaction

-- A build that was interrupted leaves an invalid index, which IF NOT EXISTS would keep.
DROP INDEX CONCURRENTLY IF EXISTS orders_by_customer;
CREATE INDEX CONCURRENTLY orders_by_customer ON orders (customer_id);
