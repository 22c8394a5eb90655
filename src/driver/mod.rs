//! Every workaround for the `postgres` crate.
//!
//! `postgres::Client` hides its socket and the transaction status, has no query timeout, and can
//! block indefinitely. This crate therefore owns the [`Connection`], and the client reaches it
//! through a `proxy`:
//!
//! ```text
//! session ────────────────────────────────┐
//!                                         ├── Connection
//! postgres::Client ── stream ── proxy ────┘
//! ```
//!
//! The client performs authentication, looks up types, and is what `Conn::client` returns. The
//! `decoder` builds the driver's `Row` and `DbError` values.

mod decoder;
mod injector;
mod proxy;
mod requests;
mod stream;
#[cfg(test)]
mod tests;

use std::io;
use std::panic::resume_unwind;
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::Mutex;
use postgres::fallible_iterator::FallibleIterator;
use postgres::types::Type;
use postgres::{Client, Statement};

pub(crate) use decoder::{decode_error, decode_rows};
use proxy::ClientProxy;
pub(crate) use requests::ClientRules;

use crate::connection::Connection;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::CommitStatus;
use crate::protocol::message::{Message, frontend};

const PARSE_COMPLETE: &[u8] = b"1\0\0\0\x04";
const NO_PARAMETERS: &[u8] = b"t\0\0\0\x06\0\0";
const NO_DATA: &[u8] = b"n\0\0\0\x04";

/// A `postgres::Client` and the connection under it.
pub(crate) struct Driver {
    /// `None` while the connection is in `shared`.
    connection: Option<Box<Connection>>,
    /// `None` only during drop.
    client: Option<Client>,
    shared: Arc<Mutex<SharedState>>,
}

/// The state that the client's stream can reach. The connection is moved here only while the
/// client or a [`ConnectionHandle`] may need it, so the session itself takes no lock.
struct SharedState {
    connection: Option<Box<Connection>>,
    proxy: ClientProxy,
}

/// Lets another thread use a connection that its owner has [shared](Driver::share_connection).
#[derive(Clone)]
pub(crate) struct ConnectionHandle(Weak<Mutex<SharedState>>);

impl ConnectionHandle {
    /// Calls `action` unless the owner or the client is using the connection.
    pub(crate) fn with_connection<T>(
        &self,
        action: impl FnOnce(&mut Connection) -> T,
    ) -> Option<T> {
        let shared = self.0.upgrade()?;
        let shared = &mut *shared.try_lock()?;
        shared.connection.as_deref_mut().filter(|_| !shared.proxy.has_request_in_flight).map(action)
    }
}

impl Driver {
    /// Runs startup and authentication. The outer error means that it could not begin.
    pub(crate) fn start(
        connection: Connection,
        config: postgres::Config,
    ) -> io::Result<Result<Driver>> {
        let connection = Some(Box::new(connection));
        let shared =
            Arc::new(Mutex::new(SharedState { connection, proxy: ClientProxy::default() }));
        let client = injector::start_client(config, &shared)?;
        Ok(client.map(|client| Driver { connection: None, client: Some(client), shared }))
    }

    #[inline]
    pub(crate) fn connection(&mut self) -> &mut Connection {
        self.connection.get_or_insert_with(|| {
            self.shared.lock().connection.take().expect("the connection is in one of two places")
        })
    }

    /// Makes the connection available to the client and to handles, until the next call of
    /// [`connection`](Self::connection).
    pub(crate) fn share_connection(&mut self) {
        if let Some(connection) = self.connection.take() {
            self.shared.lock().connection = Some(connection);
        }
    }

    pub(crate) fn create_handle(&self) -> ConnectionHandle {
        ConnectionHandle(Arc::downgrade(&self.shared))
    }

    /// Returns the client for the user's calls. [`drain_client`](Self::drain_client) must follow.
    pub(crate) fn expose_client(&mut self, rules: ClientRules) -> &mut Client {
        self.shared.lock().proxy.requests.rules = rules;
        self.client()
    }

    pub(crate) fn end_managed_transaction(&mut self) {
        self.shared.lock().proxy.requests.end_managed_transaction();
    }

    /// Calls `action` on the client, and also returns the SQL that it sent.
    pub(crate) fn record_client_sql<T: Send>(
        &mut self,
        action: impl FnOnce(&mut Client) -> T + Send,
    ) -> Result<(T, Vec<String>)> {
        self.shared.lock().proxy.requests.recorded_sql = Some(Vec::new());
        let client = self.expose_client(ClientRules::default());
        let result = run_outside_runtime(|| action(client));
        let recorded_sql = self.shared.lock().proxy.requests.recorded_sql.take();
        Ok((result?, recorded_sql.unwrap_or_default()))
    }

    fn client(&mut self) -> &mut Client {
        self.share_connection();
        self.client.as_mut().expect("the client is present until drop")
    }

    /// Lets the client finish the requests that its user left unsent or unread.
    pub(crate) fn drain_client(&mut self) -> Result<()> {
        let result = self.replay(frontend::SYNC, &[], Client::check_connection);
        self.check().and(result)
    }

    /// Fails if the connection is known to be closed.
    #[inline]
    pub(crate) fn check(&mut self) -> Result<()> {
        self.connection().check().map_err(|error| self.attach_server_error(error))
    }

    /// Replaces `error` by the server's FATAL, if it sent one. Nothing was sent for either.
    pub(crate) fn attach_server_error(&mut self, error: Error) -> Error {
        let fatal_error = self.connection().protocol().fatal_error().cloned();
        let error = match fatal_error.map(|response| decode_error(&response)) {
            Some(fatal) if fatal.code().is_none() => error,
            Some(fatal) if fatal.kind() == ErrorKind::Timeout => fatal,
            Some(fatal) => fatal.with_kind(error.kind()),
            None => error,
        };
        CommitStatus::NotStarted.apply(error)
    }

    /// Returns the types in a ParameterDescription. Custom types are looked up on the server.
    pub(crate) fn resolve_parameters(&mut self, description: Message<'_>) -> Result<Vec<Type>> {
        match description.parameter_oids().map(Type::from_oid).collect() {
            Some(built_in_types) => Ok(built_in_types),
            None => Ok(self.build_statement(description.bytes(), NO_DATA)?.params().to_vec()),
        }
    }

    /// Returns a statement with the columns of a RowDescription, for [`decode_rows`].
    /// Custom types are looked up on the server.
    pub(crate) fn resolve_columns(&mut self, description: Message<'_>) -> Result<Statement> {
        self.build_statement(NO_PARAMETERS, description.bytes())
    }

    /// Only `Client::prepare` can build a `Statement`, so the proxy answers it with the given
    /// descriptions.
    fn build_statement(&mut self, parameters: &[u8], columns: &[u8]) -> Result<Statement> {
        let responses = [PARSE_COMPLETE, parameters, columns];
        let statement = self.replay(frontend::PARSE, &responses, |client| client.prepare(""));
        // A type query returns at its first row and leaves the rest unread.
        let has_request_in_flight = self.shared.lock().proxy.has_request_in_flight;
        let drained = if has_request_in_flight { self.drain_client() } else { Ok(()) };
        statement.and_then(|statement| drained.map(|()| statement))
    }

    pub(crate) fn clear_type_cache(&mut self) {
        self.client.as_ref().inspect(|client| client.clear_type_cache());
    }

    pub(crate) fn clear_notifications(&mut self) {
        self.connection().protocol_mut().take_notifications();
        let Some(client) = &mut self.client else { return };
        let mut notifications = client.notifications();
        while !notifications.is_empty() {
            _ = notifications.iter().next();
        }
    }

    /// Makes `call`, answering the first batch that starts with `intercepted_tag` with `responses`.
    fn replay<T: Send>(
        &mut self,
        intercepted_tag: u8,
        responses: &[&[u8]],
        call: impl FnOnce(&mut Client) -> Result<T, postgres::Error> + Send,
    ) -> Result<T> {
        if self.connection().is_inherited() {
            // The client's runtime shares its epoll instance with the parent process.
            return Err(crate::connection::ForkGuard::build_error());
        }
        {
            let proxy = &mut self.shared.lock().proxy;
            (proxy.is_replaying, proxy.intercepted_tag) = (true, Some(intercepted_tag));
            proxy.canned_response.clear();
            responses.iter().for_each(|response| proxy.canned_response.extend_from_slice(response));
        }
        let client = self.client();
        let result = run_outside_runtime(|| call(client));
        let is_client_closed = client.is_closed();
        {
            let proxy = &mut self.shared.lock().proxy;
            (proxy.is_replaying, proxy.intercepted_tag) = (false, None);
        }
        if is_client_closed && self.connection().check().is_ok() {
            let message = "connection closed because the driver could not parse a response";
            self.connection().abort(ErrorKind::ConnectionLost, message.into());
        }
        result?.map_err(|error| CommitStatus::NotStarted.apply(error.into()))
    }
}

impl Drop for Driver {
    /// Closes the connection first, so that the client has nothing to wait for.
    fn drop(&mut self) {
        self.connection().close();
        let is_inherited = self.connection().is_inherited();
        self.share_connection();
        self.shared.lock().proxy.close();
        let mut client = self.client.take();
        if is_inherited || run_outside_runtime(|| drop(client.take())).is_err() {
            // Dropping it here would panic, or would disturb the parent process.
            std::mem::forget(client);
        }
    }
}

/// Calls `call` on a thread where the client's runtime can block. The current thread is unsuitable
/// inside async code, and while its thread-local storage is being destroyed.
fn run_outside_runtime<T: Send>(call: impl FnOnce() -> T + Send) -> Result<T> {
    if tokio::runtime::Handle::try_current().is_err_and(|error| error.is_missing_context()) {
        return Ok(call());
    }
    thread::scope(|scope| match thread::Builder::new().spawn_scoped(scope, call) {
        Ok(thread) => Ok(thread.join().unwrap_or_else(|panic| resume_unwind(panic))),
        Err(error) => Err(Error::caused_by(ErrorKind::Usage, error)
            .context("cannot start a thread to call postgres::Client from async code")),
    })
}
