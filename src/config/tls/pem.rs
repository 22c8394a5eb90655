//! Decodes certificates and keys. native-tls accepts only unencrypted PKCS#8 keys, so OpenSSL
//! converts the other formats.

use native_tls::{Certificate, Identity};
use openssl::pkey::{PKey, Private};
use openssl::x509::X509;

use super::files::{ClientFiles, Contents};
use crate::error::{BoxError, Error, Result};

pub(super) fn parse_roots(file: &Contents) -> Result<Vec<Certificate>> {
    require_certificates(file, Certificate::stack_from_pem(&file.bytes))
}

pub(super) fn parse_identity(files: &ClientFiles, password: Option<&str>) -> Result<Identity> {
    let ClientFiles { certificate, key } = files;
    let chain = require_certificates(certificate, X509::stack_from_pem(&certificate.bytes))?;
    let private = parse_private_key(key, password)?;
    // Without this check, a key of another algorithm is accepted and no certificate is sent.
    let public = chain[0].public_key();
    if !public.is_ok_and(|public| public.public_eq(&private)) {
        return Err(key.build_error("key does not match the client certificate"));
    }
    build_identity(&chain, &private).map_err(|error| key.build_error(error.to_string()))
}

fn build_identity(chain: &[X509], key: &PKey<Private>) -> Result<Identity, BoxError> {
    let blocks: Result<Vec<Vec<u8>>, _> = chain.iter().map(|link| link.to_pem()).collect();
    let key = key.private_key_to_pem_pkcs8()?;
    Ok(Identity::from_pkcs8(&blocks?.concat(), &key)?)
}

/// Rejects an empty list, which is what a file without PEM blocks decodes to.
fn require_certificates<T, E>(file: &Contents, decoded: Result<Vec<T>, E>) -> Result<Vec<T>> {
    match decoded {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        Ok(_) => Err(file.build_error("contains no certificate in PEM format")),
        Err(_) => Err(file.build_error("contains an invalid PEM block")),
    }
}

fn parse_private_key(file: &Contents, password: Option<&str>) -> Result<PKey<Private>> {
    // Without a passphrase argument, OpenSSL would prompt on the terminal.
    let passphrase = password.unwrap_or_default().as_bytes();
    let key = if file.has_pem_key() {
        PKey::private_key_from_pem_passphrase(&file.bytes, passphrase)
    } else {
        PKey::private_key_from_der(&file.bytes)
            .or_else(|_| PKey::private_key_from_pkcs8_passphrase(&file.bytes, passphrase))
    };
    key.map_err(|_| build_decode_error(file, password.is_some()))
}

fn build_decode_error(file: &Contents, has_password: bool) -> Error {
    file.build_error(if has_password {
        "`sslpassword` is incorrect, or the file contains no private key in PEM or DER format"
    } else {
        "key is encrypted and requires `sslpassword`, or is not in PEM or DER format"
    })
}
