# shellcheck shell=bash
# Functions shared by the scripts. Source this file; do not execute it.

set -euo pipefail
unset CDPATH

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

log() { echo "${0##*/}: $*" >&2; }

die() {
  log "$@"
  exit 1
}

has_command() { command -v "$1" >/dev/null; }

# Prints the calling script's header comment and exits with status 2.
exit_with_usage() {
  sed -n '2,/^$/s/^# \{0,1\}//p' "$scripts/${0##*/}" >&2
  exit 2
}

# Changes to the repository root, after resolving a relative CARGO_TARGET_DIR against the caller's
# directory.
enter_checkout() {
  has_command cargo || die "cargo is missing: install Rust from https://rustup.rs"
  case ${CARGO_TARGET_DIR:-/} in
    /*) ;;
    *) export CARGO_TARGET_DIR=$PWD/$CARGO_TARGET_DIR ;;
  esac
  cd "$scripts/.."
}

unset_database_variables() { unset DATABASE_URL "${!PG@}"; }

# Prints the directory of PostgreSQL's server programs, which on many systems is not on PATH.
find_postgres() {
  if [[ ${MILLPOND_POSTGRES_BIN:-} ]]; then
    echo "$MILLPOND_POSTGRES_BIN"
    return
  fi
  local initdb
  while read -r initdb; do
    # A client-only install can have initdb without the server.
    if [[ -x $initdb && -x ${initdb%/*}/postgres ]]; then
      echo "${initdb%/*}"
      return
    fi
  done < <(
    printf '%s\n' /usr/lib/postgresql/*/bin/initdb /usr/pgsql-*/bin/initdb \
      {/opt/homebrew,/usr/local}/opt/postgresql*/bin/initdb | sort -rV
    type -ap initdb
  )
  return 1
}

# Prints the path of the PgBouncer binary.
find_pgbouncer() { PATH=$PATH:/usr/sbin:/usr/local/sbin command -v "${MILLPOND_PGBOUNCER:-pgbouncer}"; }

# Usage: resolve_path_variable NAME SUFFIX...
# If the variable NAME is set, exits unless its value followed by each SUFFIX is an executable file.
# Exports the value as an absolute path, because the scripts change directory.
resolve_path_variable() {
  local path=${!1:-} suffix
  [[ $path ]] || return 0
  for suffix in "${@:2}"; do
    [[ -f $path$suffix && -x $path$suffix ]] || die "$1=$path: $path$suffix is not an executable file"
  done
  [[ $path == /* ]] || export "$1=$PWD/$path"
}

resolve_path_variable MILLPOND_POSTGRES_BIN /initdb /postgres
resolve_path_variable MILLPOND_PGBOUNCER ''
