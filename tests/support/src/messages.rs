//! Builds protocol messages and corrupts them randomly, for unit and integration tests.

use fastrand::Rng;

/// Frontend and backend message type bytes.
const TAGS: &[u8] = b"123ABCDEGHIKNPQRSTWZcdfnstv";

pub fn build_message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

/// Builds a RowDescription with one column, `n`, of type `oid`.
pub fn build_row_description(oid: u32) -> Vec<u8> {
    build_named_row_description("n", oid)
}

/// Builds a RowDescription with one column, `name`, of type `oid`.
pub fn build_named_row_description(name: &str, oid: u32) -> Vec<u8> {
    build_message(
        b'T',
        &[b"\0\x01", name.as_bytes(), &[0; 7], &oid.to_be_bytes(), &[0; 8]].concat(),
    )
}

pub fn build_data_row(value: &[u8]) -> Vec<u8> {
    build_message(b'D', &[b"\0\x01", &(value.len() as u32).to_be_bytes()[..], value].concat())
}

pub fn build_error_response(severity: &str, code: &str) -> Vec<u8> {
    build_message(b'E', format!("S{severity}\0V{severity}\0C{code}\0Mit failed\0\0").as_bytes())
}

fn generate_random_bytes(rng: &mut Rng) -> Vec<u8> {
    let length = rng.usize(..24);
    (0..length).map(|_| if rng.bool() { rng.u8(..3) } else { rng.u8(..) }).collect()
}

/// Concatenates `messages` after a few random mutations. Most mutations keep the length fields
/// valid, so that they reach the code behind the header parser.
pub fn corrupt_messages(mut messages: Vec<Vec<u8>>, rng: &mut Rng) -> Vec<u8> {
    for _ in 0..rng.usize(1..=3) {
        let (index, other_index) = (rng.usize(..messages.len()), rng.usize(..messages.len()));
        let (tag, length) = (TAGS[rng.usize(..TAGS.len())], messages[index].len());
        match rng.u8(..9) {
            0 if messages.len() > 1 => _ = messages.remove(index),
            1 => messages.insert(index, messages[other_index].clone()),
            2 => messages.swap(index, other_index),
            3 => messages[index][0] = tag,
            4 => messages.insert(index, build_message(tag, &generate_random_bytes(rng))),
            5 => {
                messages[index] =
                    build_message(messages[index][0], &messages[index][5..rng.usize(5..=length)])
            }
            6 => messages
                .insert(index, build_error_response(["ERROR", "FATAL"][rng.usize(..2)], "57P01")),
            _ if length > 5 => messages[index][rng.usize(5..length)] = rng.u8(..),
            _ => messages[index] = build_message(messages[index][0], &generate_random_bytes(rng)),
        }
    }
    let mut bytes = messages.concat();
    let index = rng.usize(..bytes.len());
    match rng.u8(..16) {
        0 => bytes = generate_random_bytes(rng),
        1 => bytes.truncate(index),
        2 => bytes[index] = rng.u8(..),
        _ => {}
    }
    bytes
}
