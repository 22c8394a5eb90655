package main

import "log"

// Both libraries' rows have these methods.
type scanner interface{ Scan(...any) error }

type stream interface {
	scanner
	Next() bool
	Err() error
}

// A stream scans every row into one item, which saves two allocations a row.
type item struct {
	id   int32
	name string
}

func (actual *item) check(row scanner, id int32) {
	check(row.Scan(&actual.id, &actual.name))
	if actual.id != id || actual.name != itemName {
		log.Fatalf("expected item %d, got %v", id, *actual)
	}
}

func checkItem(row scanner, id int32) {
	new(item).check(row, id)
}

// Both libraries release the connection when Next returns false.
func checkSeries(rows stream) {
	var actual item
	var rowCount int32
	for rows.Next() {
		rowCount++
		actual.check(rows, rowCount)
	}
	check(rows.Err())
	if rowCount != size {
		log.Fatalf("expected %d rows, got %d", size, rowCount)
	}
}
