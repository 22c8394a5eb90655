/* The baseline: prints the latency in nanoseconds of each of argv[2] notifications. */

#include <libpq-fe.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  PGconn *connection = PQconnectdb(argv[1]);
  if (PQresultStatus(PQexec(connection, "LISTEN latency")) != PGRES_COMMAND_OK) {
    fputs(PQerrorMessage(connection), stderr);
    return 1;
  }
  int count = atoi(argv[2]);
  long long *latencies = calloc(count, sizeof *latencies);
  puts("ready");
  fflush(stdout);
  struct pollfd descriptor = {.fd = PQsocket(connection), .events = POLLIN};
  for (int index = 0; index < count; index++) {
    PGnotify *notification;
    while (!(notification = PQnotifies(connection))) {
      if (poll(&descriptor, 1, -1) < 0 || !PQconsumeInput(connection)) return 1;
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    latencies[index] = now.tv_sec * 1000000000LL + now.tv_nsec - atoll(notification->extra);
    PQfreemem(notification);
  }
  for (int index = 0; index < count; index++) printf("%lld\n", latencies[index]);
  PQfinish(connection);
  return 0;
}
