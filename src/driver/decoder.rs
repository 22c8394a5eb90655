//! Builds the driver's `Row` and `DbError` values from messages that have already been read.
//!
//! Neither type has a public constructor. The decoder therefore calls a second client, which has
//! an in-memory stream and no runtime, and writes the received messages to that stream.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::tls::NoTlsStream;
use tokio_postgres::{Client, Config, Connection, NoTls, Row, Statement};

use crate::connection::noop_context;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::message::ErrorResponse;

const AUTHENTICATION_OK: Bytes = Bytes::from_static(b"R\0\0\0\x08\0\0\0\0");
const BIND_COMPLETE: Bytes = Bytes::from_static(b"2\0\0\0\x04");
const READY_FOR_QUERY: Bytes = Bytes::from_static(b"Z\0\0\0\x05I");

/// A decoder that has held a larger chunk is dropped, because its buffer never shrinks.
const MAX_RETAINED_LENGTH: usize = 1 << 20;

thread_local! {
    static DECODER: Cell<Option<Box<Decoder>>> = const { Cell::new(None) };
}

/// Decodes consecutive DataRow messages that have the columns of `statement`.
pub(crate) fn decode_rows(statement: Option<&Statement>, messages: Bytes) -> Result<Vec<Row>> {
    let Some(statement) = statement else {
        return Err(Error::new(
            ErrorKind::Conversion,
            "the statement returned rows that it had not described",
        ));
    };
    with_decoder(messages.len(), |Decoder { client, poller }| {
        let responses = [BIND_COMPLETE, messages, READY_FOR_QUERY];
        Ok(poller.run_to_completion(client.query(statement, &[]), responses)?)
    })
}

/// Decodes `response`. The caller must apply a commit status to the result.
pub(crate) fn decode_error(response: &ErrorResponse) -> Error {
    let mut message = BytesMut::new();
    response.write(&mut message);
    with_decoder(message.len(), |Decoder { client, poller }| {
        match poller
            .run_to_completion(client.check_connection(), [message.freeze(), READY_FOR_QUERY])
        {
            Err(error) => Error::from(error),
            Ok(()) => Error::new(ErrorKind::Database, "the server reported an error"),
        }
    })
}

/// Uses the thread's decoder, or a new one while the thread's storage is being destroyed.
fn with_decoder<T>(input_length: usize, decode: impl FnOnce(&mut Decoder) -> T) -> T {
    let mut decoder =
        DECODER.try_with(Cell::take).ok().flatten().unwrap_or_else(|| Box::new(Decoder::new()));
    let result = decode(&mut decoder);
    if input_length <= MAX_RETAINED_LENGTH {
        _ = DECODER.try_with(|slot| slot.set(Some(decoder)));
    }
    result
}

struct Decoder {
    client: Client,
    poller: ConnectionPoller,
}

struct ConnectionPoller {
    connection: Connection<MemoryStream, NoTlsStream>,
    stream: MemoryStream,
}

impl Decoder {
    fn new() -> Decoder {
        let stream = MemoryStream::default();
        stream.0.lock().extend([AUTHENTICATION_OK, READY_FOR_QUERY]);
        let mut config = Config::new();
        let startup = pin!(config.user("decoder").connect_raw(stream.clone(), NoTls));
        let Poll::Ready(Ok((client, connection))) = startup.poll(&mut noop_context()) else {
            unreachable!("the stream holds the complete startup response")
        };
        Decoder { client, poller: ConnectionPoller { connection, stream } }
    }
}

impl ConnectionPoller {
    /// Polls `call` until it completes. `responses` must be complete messages that end with a
    /// ReadyForQuery.
    fn run_to_completion<T>(
        &mut self,
        call: impl Future<Output = T>,
        responses: impl IntoIterator<Item = Bytes>,
    ) -> T {
        let mut call = pin!(call);
        let mut responses = Some(responses);
        loop {
            if let Poll::Ready(result) = call.as_mut().poll(&mut noop_context()) {
                return result;
            }
            if let Some(responses) = responses.take() {
                // The connection must receive the request before its responses. This poll also
                // discards the input that a failed call left unread.
                self.poll_connection();
                self.stream.0.lock().extend(responses);
            }
            self.poll_connection();
        }
    }

    fn poll_connection(&mut self) {
        let result = self.connection.poll_message(&mut noop_context());
        assert!(result.is_pending(), "no message in the stream ends the connection");
    }
}

/// A stream that returns the queued chunks and discards all writes.
#[derive(Clone, Default)]
struct MemoryStream(Arc<Mutex<VecDeque<Bytes>>>);

impl AsyncRead for MemoryStream {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut chunks = self.0.lock();
        if chunks.is_empty() {
            return Poll::Pending;
        }
        while let Some(chunk) = chunks.front_mut() {
            let length = chunk.len().min(buffer.remaining());
            buffer.put_slice(&chunk[..length]);
            chunk.advance(length);
            if chunks.pop_front_if(|chunk| chunk.is_empty()).is_none() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MemoryStream {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
