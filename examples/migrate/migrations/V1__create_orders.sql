CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer_id int NOT NULL,
    cents bigint NOT NULL
);

INSERT INTO orders (customer_id, cents) SELECT n % 1000, n FROM generate_series(1, 50000) n;
