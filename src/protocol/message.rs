//! Protocol messages: a tag byte, a length and a body.

use bytes::{BufMut, BytesMut};
use postgres_protocol::message::backend::Header;

/// Builders and tags of the messages that a client sends.
pub(crate) mod frontend {
    pub(crate) use postgres_protocol::message::frontend::*;

    pub(crate) const BIND: u8 = b'B';
    pub(crate) const CLOSE: u8 = b'C';
    pub(crate) const COPY_DATA: u8 = b'd';
    pub(crate) const COPY_DONE: u8 = b'c';
    pub(crate) const COPY_FAIL: u8 = b'f';
    pub(crate) const DESCRIBE: u8 = b'D';
    pub(crate) const EXECUTE: u8 = b'E';
    pub(crate) const PARSE: u8 = b'P';
    pub(crate) const QUERY: u8 = b'Q';
    pub(crate) const SYNC: u8 = b'S';
}

/// Tags of the messages that a server sends.
pub(crate) mod backend {
    pub(crate) use postgres_protocol::message::backend::{
        AUTHENTICATION_TAG as AUTHENTICATION, BACKEND_KEY_DATA_TAG as BACKEND_KEY_DATA,
        BIND_COMPLETE_TAG as BIND_COMPLETE, CLOSE_COMPLETE_TAG as CLOSE_COMPLETE,
        COMMAND_COMPLETE_TAG as COMMAND_COMPLETE, COPY_DATA_TAG as COPY_DATA,
        COPY_IN_RESPONSE_TAG as COPY_IN_RESPONSE, DATA_ROW_TAG as DATA_ROW,
        EMPTY_QUERY_RESPONSE_TAG as EMPTY_QUERY_RESPONSE, ERROR_RESPONSE_TAG as ERROR_RESPONSE,
        NO_DATA_TAG as NO_DATA, NOTICE_RESPONSE_TAG as NOTICE_RESPONSE,
        NOTIFICATION_RESPONSE_TAG as NOTIFICATION_RESPONSE,
        PARAMETER_DESCRIPTION_TAG as PARAMETER_DESCRIPTION,
        PARAMETER_STATUS_TAG as PARAMETER_STATUS, PARSE_COMPLETE_TAG as PARSE_COMPLETE,
        PORTAL_SUSPENDED_TAG as PORTAL_SUSPENDED, READY_FOR_QUERY_TAG as READY_FOR_QUERY,
        ROW_DESCRIPTION_TAG as ROW_DESCRIPTION,
    };
}

/// Field codes of ErrorResponse and NoticeResponse.
pub(crate) mod field {
    pub(crate) const CODE: u8 = b'C';
    pub(crate) const CONSTRAINT: u8 = b'n';
    pub(crate) const CONTEXT: u8 = b'W';
    pub(crate) const FILE: u8 = b'F';
    pub(crate) const MESSAGE: u8 = b'M';
    pub(crate) const POSITION: u8 = b'P';
    pub(crate) const ROUTINE: u8 = b'R';
    pub(crate) const SEVERITY: u8 = b'S';
    /// The severity in English. PgBouncer omits it from the errors that it generates.
    pub(crate) const UNLOCALIZED_SEVERITY: u8 = b'V';
}

const HEADER_LENGTH: usize = 5;

/// One complete message, borrowed from a buffer.
///
/// postgres-protocol's parser takes ownership of the bytes. This view lets a message be inspected
/// and then forwarded unchanged.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message<'a>(&'a [u8]);

impl<'a> Message<'a> {
    /// Returns the message at the start of `bytes`, or `None` if it is incomplete.
    #[inline]
    pub(crate) fn parse(bytes: &'a [u8]) -> std::io::Result<Option<Message<'a>>> {
        let header = Header::parse(bytes)?;
        Ok(header.and_then(|header| bytes.get(..1 + header.len() as usize)).map(Message))
    }

    /// Iterates over `bytes` up to the first incomplete or malformed message.
    #[inline]
    pub(crate) fn iter(mut bytes: &'a [u8]) -> impl Iterator<Item = Message<'a>> {
        std::iter::from_fn(move || {
            let message = Message::parse(bytes).ok()??;
            bytes = &bytes[message.0.len()..];
            Some(message)
        })
    }

    #[inline]
    pub(crate) fn tag(self) -> u8 {
        self.0[0]
    }

    #[inline]
    pub(crate) fn bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub(crate) fn body(self) -> &'a [u8] {
        &self.0[HEADER_LENGTH..]
    }

    /// Whether this is the last response to an Execute, or to one statement of a Query.
    pub(crate) fn completes_statement(self) -> bool {
        use backend::{COMMAND_COMPLETE, EMPTY_QUERY_RESPONSE, PORTAL_SUSPENDED};
        matches!(self.tag(), COMMAND_COMPLETE | EMPTY_QUERY_RESPONSE | PORTAL_SUSPENDED)
    }

    /// The command tag of a CommandComplete, such as `INSERT 0 3`.
    pub(crate) fn command_tag(self) -> &'a str {
        decode_text(split_string(self.body()).0)
    }

    /// The column values of a DataRow. NULL is returned as an empty value.
    pub(crate) fn values(self) -> impl Iterator<Item = &'a [u8]> {
        let mut remaining = self.body().get(2..).unwrap_or_default();
        std::iter::from_fn(move || {
            let (length, rest) = remaining.split_first_chunk()?;
            let length = usize::try_from(i32::from_be_bytes(*length)).unwrap_or(0);
            let value;
            (value, remaining) = rest.split_at_checked(length)?;
            Some(value)
        })
    }

    /// The name and type OID of each column of a RowDescription. NoData has no columns.
    pub(crate) fn columns(self) -> impl Iterator<Item = (&'a [u8], u32)> {
        let mut remaining = self.body().get(2..).unwrap_or_default();
        std::iter::from_fn(move || {
            let (name, rest) = split_string(remaining);
            // Table OID (4), column number (2), type OID (4), size (2), modifier (4), format (2).
            let (attributes, rest) = rest.split_first_chunk::<18>()?;
            remaining = rest;
            Some((name, u32::from_be_bytes(*attributes[6..].first_chunk()?)))
        })
    }

    /// The type OIDs of a ParameterDescription.
    pub(crate) fn parameter_oids(self) -> impl ExactSizeIterator<Item = u32> {
        let (oids, _) = self.body().get(2..).unwrap_or_default().as_chunks();
        oids.iter().map(|oid| u32::from_be_bytes(*oid))
    }
}

/// An owned ErrorResponse or NoticeResponse.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ErrorResponse(Vec<u8>);

impl ErrorResponse {
    pub(crate) fn new(message: Message<'_>) -> ErrorResponse {
        ErrorResponse(message.body().to_vec())
    }

    /// Builds a response with severity ERROR.
    pub(crate) fn build(code: &str, text: &str) -> ErrorResponse {
        let mut response = ErrorResponse(b"SERROR\0VERROR\0\0".to_vec());
        response.set(field::CODE, code);
        response.set(field::MESSAGE, text);
        response
    }

    /// Returns the field with the given [`field`] code, or `""` if it is absent.
    pub(crate) fn get(&self, code: u8) -> &str {
        self.fields().find_map(|field| field.strip_prefix(&[code])).map_or("", decode_text)
    }

    /// Adds or replaces the field with the given [`field`] code.
    pub(crate) fn set(&mut self, code: u8, value: &str) {
        let others = self.fields().filter(|field| field[0] != code);
        let mut body: Vec<u8> =
            others.flat_map(|field| [field, b"\0"]).flatten().copied().collect();
        body.extend([&[code], value.replace('\0', "").as_bytes(), b"\0\0"].concat());
        self.0 = body;
    }

    /// The SQLSTATE.
    pub(crate) fn code(&self) -> &str {
        self.get(field::CODE)
    }

    /// The severity, in English if the sender provides that.
    pub(crate) fn severity(&self) -> &str {
        match self.get(field::UNLOCALIZED_SEVERITY) {
            "" => self.get(field::SEVERITY),
            severity => severity,
        }
    }

    /// Whether this is a notice that a client receives only if it lowers `client_min_messages`.
    pub(crate) fn is_server_log(&self) -> bool {
        matches!(self.severity(), "LOG" | "DEBUG")
    }

    pub(crate) fn is_fatal(&self) -> bool {
        [field::UNLOCALIZED_SEVERITY, field::SEVERITY]
            .into_iter()
            .any(|code| matches!(self.get(code), "FATAL" | "PANIC"))
    }

    pub(crate) fn write(&self, out: &mut BytesMut) {
        write(backend::ERROR_RESPONSE, &[&self.0], out);
    }

    fn fields(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split(|&byte| byte == 0).take_while(|field| !field.is_empty())
    }
}

/// Splits a NUL-terminated string off the front of `bytes`.
pub(crate) fn split_string(bytes: &[u8]) -> (&[u8], &[u8]) {
    let end = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len());
    (&bytes[..end], bytes.get(end + 1..).unwrap_or_default())
}

/// Decodes UTF-8, which is the client encoding. Invalid input gives `""`.
pub(crate) fn decode_text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_default()
}

/// Appends a message whose body is the concatenation of `parts`.
#[inline]
pub(crate) fn write(tag: u8, parts: &[&[u8]], out: &mut BytesMut) {
    let length = 4 + parts.iter().map(|part| part.len()).sum::<usize>();
    out.put_u8(tag);
    out.put_u32(length as u32);
    parts.iter().for_each(|part| out.put_slice(part));
}
