package main

import (
	"context"

	"github.com/jackc/pgx/v4"
	"github.com/jackc/pgx/v4/pgxpool"
)

func openPgxpool() func(id int32) {
	ctx := context.Background()
	config := must(pgxpool.ParseConfig(url))
	config.MaxConns = connections
	pool := must(pgxpool.ConnectConfig(ctx, config))

	updateInTransaction := func(id int32) {
		tx := must(pool.Begin(ctx))
		must(tx.Exec(ctx, statements[0], id))
		check(tx.Commit(ctx))
	}
	return map[string]func(int32){
		"point:default":  func(id int32) { checkItem(pool.QueryRow(ctx, statements[0], id), id) },
		"write:default":  func(id int32) { must(pool.Exec(ctx, statements[0], id)) },
		"stream:default": func(int32) { checkSeries(must(pool.Query(ctx, statements[0], size))) },
		"page:default": func(id int32) {
			var batch pgx.Batch
			for _, statement := range statements {
				batch.Queue(statement, id)
			}
			results := pool.SendBatch(ctx, &batch)
			for range statements {
				checkItem(results.QueryRow(), id)
			}
			check(results.Close())
		},
		"transaction:default": updateInTransaction,
		"mixed:default": func(id int32) {
			if isWrite(id) {
				updateInTransaction(id)
			} else {
				checkItem(pool.QueryRow(ctx, selectRead(id), id), id)
			}
		},
		"select-update:default": func(id int32) {
			tx := must(pool.Begin(ctx))
			checkItem(tx.QueryRow(ctx, statements[0], id), id)
			must(tx.Exec(ctx, statements[1], id))
			check(tx.Commit(ctx))
		},
		// A batch is a transaction of its own.
		"transaction:pipeline": func(id int32) {
			var batch pgx.Batch
			batch.Queue(statements[0], id)
			check(pool.SendBatch(ctx, &batch).Close())
		},
		"insert:default": func(int32) {
			var batch pgx.Batch
			for id := int32(1); id <= size; id++ {
				batch.Queue(statements[0], id, itemName)
			}
			check(pool.SendBatch(ctx, &batch).Close())
		},
		"insert:copy": func(int32) {
			rows := pgx.CopyFromSlice(int(size), func(index int) ([]any, error) {
				return []any{int32(index + 1), itemName}, nil
			})
			must(pool.CopyFrom(ctx, pgx.Identifier{"events"}, []string{"id", "name"}, rows))
		},
	}[workload+":"+variant]
}
