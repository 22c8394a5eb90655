package main

import (
	"database/sql"

	_ "github.com/jackc/pgx/v4/stdlib"
)

// pgx keeps a statement cache under database/sql, so plain SQL text is one round trip.
func openDatabaseSQL() func(id int32) {
	db := must(sql.Open("pgx", url))
	db.SetMaxOpenConns(int(connections))
	db.SetMaxIdleConns(int(connections))
	check(db.Ping())

	read := func(id int32) {
		for _, statement := range statements {
			checkItem(db.QueryRow(statement, id), id)
		}
	}
	return map[string]func(int32){
		"point":  read,
		"page":   read,
		"stream": func(int32) { checkSeries(must(db.Query(statements[0], size))) },
		"transaction": func(id int32) {
			tx := must(db.Begin())
			must(tx.Exec(statements[0], id))
			check(tx.Commit())
		},
		"insert": func(int32) {
			tx := must(db.Begin())
			for id := int32(1); id <= size; id++ {
				must(tx.Exec(statements[0], id, itemName))
			}
			check(tx.Commit())
		},
	}[workload]
}
